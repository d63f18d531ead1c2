"""Stands in for NVIDIA's DRA driver: dra_driver.py CLAIM_UID POOL DEVICE serves until its input ends.

It prints the name of each call.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc  # type: ignore[import-untyped]
from rival import message

SOCKET = "/var/lib/kubelet/plugins_registry/gpu.nvidia.com.sock"


def main(claim: bytes, pool: bytes, device: bytes) -> None:
    services = {
        "pluginregistration.Registration": {
            "GetInfo": message(b"DRAPlugin", b"gpu.nvidia.com", SOCKET.encode(), b"v1.DRAPlugin"),
            "NotifyRegistrationStatus": b"",
        },
        "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": {
            "NodePrepareResources": message(message(claim, message(message(b"card", pool, device)))),
            "NodeUnprepareResources": message(message(claim, b"")),
        },
    }

    def answering(name: str, answer: bytes) -> object:
        def handle(request: bytes, context: object) -> bytes:
            print(name, flush=True)
            return answer

        return grpc.unary_unary_rpc_method_handler(handle)

    handlers = [
        grpc.method_handlers_generic_handler(
            service, {name: answering(name, one) for name, one in answers.items()}
        )
        for service, answers in services.items()
    ]
    server = grpc.server(ThreadPoolExecutor(2), handlers)
    server.add_insecure_port(f"unix:{SOCKET}")
    server.start()
    sys.stdin.read()
    server.stop(0).wait()


main(*map(str.encode, sys.argv[1:]))
