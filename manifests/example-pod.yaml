# A pod with 2 GiB of a card. It asks CUDA how large the card is, and is told of its share alone.
apiVersion: v1
kind: Pod
metadata:
  name: gpuslice-example
  annotations:
    gpuslice.io/memory: 2Gi
spec:
  restartPolicy: Never
  containers:
    - name: app
      image: docker.io/library/python:3.12-slim
      command:
        - python3
        - -c
        - |
          import ctypes
          cuda, total = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t()
          assert cuda.cuInit(0) == 0 and cuda.cuDeviceTotalMem_v2(ctypes.byref(total), 0) == 0
          print(f"this pod's card has {total.value >> 20} MiB besides one context")
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
