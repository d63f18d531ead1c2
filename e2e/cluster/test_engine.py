"""A pod serves a real pretrained model, on the CPU, to several workers."""

import json
from pathlib import Path

import numpy as np

EMBEDDER = Path(__file__).with_name("workloads") / "embedder.py"
# The columns of /proc/net/tcp: 127.0.0.1:8001, any peer, listening.
GRPC_ON_LOOPBACK = "0100007F:1F41 00000000:0000 0A"


def test_workers_get_the_pretrained_models_own_answers_from_one_copy(inference):
    # With no request, the workers get CPU time only while the executor rests, and their calls never overlap.
    workers = inference.container(resources={"requests": {"cpu": "500m"}})
    pod = inference.pod("embed", workers, memory="1Gi", models="minilm: embedder:load")
    inference.modules(pod, {"embedder.py": EMBEDDER.read_text()})
    namespace = inference.namespace
    namespace.start(pod)

    found = {
        name: np.array(it)
        for name, it in json.loads(namespace.exec("embed", "python3", "-m", "embedder")).items()
    }
    for name in ("declared", "shared"):
        assert found[name].shape == (6, 10, 384)
        assert np.abs(found[name] - found["own"]).max() < 1e-4, name
    # The sentences are pairs of paraphrases, which random weights would not find.
    vectors = found["declared"][:, 0] / np.linalg.norm(found["declared"][:, 0], axis=1, keepdims=True)
    assert (vectors @ vectors.T - np.eye(6)).argmax(1).tolist() == [1, 0, 3, 2, 5, 4]

    model = next(
        model for model in namespace.status("embed")["engine"]["models"] if model["name"] == "minilm"
    )
    assert (model["device"], model["batching"], model["requests"]) == ("cpu", "yes", 60)
    assert model["batches"] < 60 and "runs on the CPU" in model["notes"][0]
    assert (
        namespace.metrics("embed", "gpuslice").value("gpuslice_engine_batch_size_sum", model="minilm") == 60
    )
    assert GRPC_ON_LOOPBACK in namespace.exec("embed", "cat", "/proc/net/tcp")
    has_library = "import gpuslice._native as native; print(native.library() is not None)"
    assert namespace.exec("embed", "python3", "-c", has_library).strip() == "True"
