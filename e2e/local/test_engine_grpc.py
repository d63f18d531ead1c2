"""The Open Inference Protocol, with NVIDIA's own client."""

import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
from kit.ports import free_port
from kit.waiting import wait_for, wait_until
from tritonclient.grpc import service_pb2
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PAIR = {
    "inputs": ["a FP32[-1,2]", "b FP32[-1,2]"],
    "outputs": ["sum FP32[-1,2]", "difference FP32[-1,2]"],
    "max-batch": 8,
    "batch": True,
}
MODELS = {"sum_and_difference": PAIR, "scale": {}, "fussy": {}, "shout": {}, "gated": {"max-queue": 1}}
ROW = np.array([[1, 2]], np.float32)


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def run(serve, port):
    return serve(MODELS, grpc_addr=port)


@pytest.fixture
def client(run, port):
    with triton.InferenceServerClient(f"127.0.0.1:{port}") as client:
        wait_until(client.is_server_ready, "the models to load")
        yield client


def infer(client, model, outputs=(), **arrays):
    inputs = [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays.items()
    ]
    return client.infer(model, inputs, outputs=[triton.InferRequestedOutput(name) for name in outputs])


def test_it_describes_itself_and_its_models(client):
    assert client.is_server_live() and client.get_server_metadata().name == "gpuslice"
    assert (client.is_model_ready("scale"), client.is_model_ready("absent")) == (True, False)
    metadata = client.get_model_metadata("sum_and_difference")
    assert [(tensor.name, tensor.datatype, tensor.shape) for tensor in metadata.outputs] == [
        ("sum", "FP32", [-1, 2]),
        ("difference", "FP32", [-1, 2]),
    ]
    config = client.get_model_config("sum_and_difference", as_json=True)["config"]
    assert (config["name"], config["max_batch_size"]) == ("sum_and_difference", 8)
    assert config["input"] == [{"name": name, "data_type": "TYPE_FP32", "dims": ["2"]} for name in "ab"]
    assert [output["name"] for output in config["output"]] == ["sum", "difference"]


def test_inputs_and_outputs_go_by_their_names(client):
    result = infer(client, "sum_and_difference", b=ROW, a=ROW * 10)
    assert [result.as_numpy(name).tolist() for name in ("sum", "difference")] == [[[11, 22]], [[9, 18]]]
    chosen = infer(client, "sum_and_difference", ["difference"], a=ROW, b=ROW)
    assert [output.name for output in chosen.get_response().outputs] == ["difference"]


def test_every_type_goes_there_and_back(client):
    for code in "bhiqBHIQefd":
        result = infer(client, "scale", x=ROW.astype(code)).as_numpy("output0")
        assert (result.dtype, result.tolist()) == (np.dtype(code), [[2, 4]])
    words = np.array([[b"a\0b", b""], ["é".encode(), b"z"]], object)
    shouted = infer(client, "shout", words=words).as_numpy("output0")
    assert shouted.tolist() == [[b"A\0B", b""], ["é".encode(), b"Z"]]


def test_typed_contents_work_as_raw_ones_do(client):
    request = service_pb2.ModelInferRequest(model_name="scale", id="mine")
    request.inputs.add(name="x", datatype="INT16", shape=[1, 2]).contents.int_contents.extend([-3, 4])
    reply = client._client_stub.ModelInfer(request)
    assert (reply.id, np.frombuffer(reply.raw_output_contents[0], np.int16).tolist()) == ("mine", [-6, 8])


def test_callers_at_once_are_batched_and_each_gets_its_own_rows(run, client):
    def call(number):
        return infer(client, "sum_and_difference", a=ROW * number, b=ROW).as_numpy("sum").tolist()

    def is_batched():
        assert list(threads.map(call, range(100))) == [[[n + 1, 2 * n + 2]] for n in range(100)]
        return run.model("sum_and_difference")["batching"] == "yes"

    with ThreadPoolExecutor(16) as threads:
        wait_until(is_batched, "a batch")


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_a_request_may_be_compressed(client, algorithm):
    x = triton.InferInput("x", ROW.shape, "FP32").set_data_from_numpy(ROW)
    assert client.infer("scale", [x], compression_algorithm=algorithm).as_numpy("output0").tolist() == [
        [2, 4]
    ]


def raw(port, method, request):
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        return channel.unary_unary(method)(request, timeout=30)


def test_the_standard_health_check_says_serving(client, port):
    assert raw(port, "/grpc.health.v1.Health/Check", b"") == b"\x08\x01"


def test_a_request_of_empty_inputs_takes_little_more_memory_than_its_size(run, client, port):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{run.sidecar()}/status").read_text())[1]) << 10

    before, request = peak(), b"\x0a\x05scale" + b"\x2a\x00" * (4 << 20)
    with pytest.raises(grpc.RpcError) as refused:
        raw(port, "/inference.GRPCInferenceService/ModelInfer", request)
    assert refused.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert peak() - before < 4 * len(request)


def test_each_mistake_gets_its_code_and_its_cause(client):
    pair = "sum_and_difference"
    for model, arguments, code, cause in [
        ("absent", {"x": ROW}, "NOT_FOUND", "the engine has fussy|scale"),
        (pair, {"a": ROW, "c": ROW}, "INVALID_ARGUMENT", 'no input "c"; it takes a FP32'),
        (pair, {"a": ROW}, "INVALID_ARGUMENT", '"b" is missing'),
        (pair, {"a": ROW, "b": ROW.T}, "INVALID_ARGUMENT", r"was given FP32\[2, 1\]"),
        (pair, {"a": ROW, "b": ROW.astype(int)}, "INVALID_ARGUMENT", "was given INT64"),
        (pair, {"a": ROW, "b": ROW, "outputs": ["product"]}, "INVALID_ARGUMENT", "it has sum, difference"),
        ("fussy", {"x": -ROW}, "INTERNAL", r"(?s)no negatives.*served\.py"),
        ("scale", {"x": np.zeros((1, 65 << 20), np.uint8)}, "OUT_OF_RANGE", f"limit is: {64 << 20} bytes"),
    ]:
        with pytest.raises(InferenceServerException, match=cause) as raised:
            infer(client, model, **arguments)
        assert raised.value.status() == f"StatusCode.{code}"
    assert infer(client, "fussy", x=ROW * ROW).as_numpy("output0").tolist() == [[1, 2]]


def test_a_full_queue_is_resource_exhausted(run, client):
    run.block(run.caller())
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(infer, client, "gated", x=ROW)
        wait_for(lambda: run.model("gated")["queued"], 1)
        with pytest.raises(InferenceServerException, match="RESOURCE_EXHAUSTED.*is full"):
            infer(client, "gated", x=ROW)
        Path("open").touch()
        assert waiting.result().as_numpy("output0").tolist() == [[1, 2]]


def test_a_pickle_from_the_network_stays_bytes(client):
    pickled = pickle.dumps([1, 2], protocol=0)
    result = infer(client, "scale", x=np.array([pickled], object))
    assert result.as_numpy("output0").tolist() == [pickled * 2]


def test_only_a_model_that_was_shared_under_a_name_is_served(run, client):
    run.caller()("(named := gpuslice.share(np.negative, name='negative'), unnamed := gpuslice.share(abs))")
    assert infer(client, "negative", input0=ROW).as_numpy("output0").tolist() == [[-1, -2]]
    assert run.model("abs") and not client.is_model_ready("abs")


def test_a_bare_port_is_on_loopback_alone(client, port):
    tables = [line.split() for name in ("tcp", "tcp6") for line in _lines(f"/proc/net/{name}")]
    listening = [row[1] for row in tables if row[3] == "0A" and row[1].endswith(f":{port:04X}")]
    assert listening == [f"0100007F:{port:04X}"]


def _lines(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []
