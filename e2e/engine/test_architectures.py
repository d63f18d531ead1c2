"""Public architectures, built small from their configurations."""

import random

import gpuslice
import pytest
import torch
import transformers
from tools import assert_close, entry, notes, together

LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "hidden_size": 32, "intermediate_size": 48}
TEXT = {
    "Bert": LAYERS,
    "Roberta": LAYERS,
    "DistilBert": {"n_layers": 2, "n_heads": 2, "dim": 32, "hidden_dim": 48},
    "Electra": {**LAYERS, "embedding_size": 24},
    "GPT2": {"n_layer": 2, "n_head": 2, "n_embd": 32, "use_cache": False},
    "Llama": {**LAYERS, "num_key_value_heads": 1, "use_cache": False},
    "T5": {"num_layers": 2, "num_heads": 2, "d_model": 32, "d_kv": 16, "d_ff": 48},
}
VISION = {
    "ViT": {**LAYERS, "image_size": 32, "patch_size": 8},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "ConvNext": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "MobileNetV2": {"depth_multiplier": 0.25},
    "Swin": {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4},
}
TOKENS = {"vocab_size": 90, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}


def build(name, kind="Model", **sizes):
    config = getattr(transformers, f"{name}Config")(**sizes)
    return getattr(transformers, name + ("EncoderModel" if name == "T5" else kind))(config).eval()


def sentence(choose):
    mask = torch.ones(1, choose.choice([5, 9, 12, 17]), dtype=torch.long)
    mask[:, -2:] = choose.random() < 0.7
    return {"input_ids": torch.randint(3, 90, mask.shape), "attention_mask": mask}


def check(name, plain, make_call):
    shared = gpuslice.share(plain, name=name)
    for _ in range(5):
        calls = [make_call() for _ in range(12)]
        for result, call in zip(together(shared, calls, rounds=1)[0], calls):
            if isinstance(result, BaseException):
                raise result
            wanted = plain(**call)
            assert type(result) is type(wanted)
            assert_close(dict(result), dict(wanted))
    assert entry(name)["batching"] == "yes" and entry(name)["batches"] < entry(name)["requests"], notes(name)
    call = make_call() | {"output_hidden_states": True}
    assert_close(shared(**call).hidden_states, plain(**call).hidden_states)
    assert_close(shared.state_dict(), plain.state_dict())
    return notes(name)


@pytest.mark.parametrize("name", TEXT)
def test_a_text_model_is_batched_and_gives_the_plain_answers(name):
    choose = random.Random(0)
    said = check(name, build(name, **TEXT[name], **TOKENS), lambda: sentence(choose))
    assert "one length" not in said


@pytest.mark.parametrize("name", VISION)
def test_a_vision_model_is_batched_and_gives_the_plain_answers(name):
    check(name, build(name, **VISION[name]), lambda: {"pixel_values": torch.randn(1, 3, 32, 32)})


class Collector:
    def __init__(self):
        self.tokens = []

    def put(self, ids):
        self.tokens.append(ids.tolist())

    def end(self):
        self.tokens.append("end")


@pytest.fixture(
    scope="module", params=[("GPT2", "LMHeadModel"), ("Llama", "ForCausalLM")], ids=lambda pair: pair[0]
)
def decoder(request):
    name, kind = request.param
    torch.manual_seed(0)
    plain = build(name, kind, **TEXT[name] | {"use_cache": True, "initializer_range": 0.3}, **TOKENS).double()
    return plain, gpuslice.share(plain)


@pytest.mark.parametrize("do_sample", [False, True], ids=["greedy", "sampling"])
def test_generate_gives_the_plain_text_stream_and_generator(decoder, do_sample):
    def generate(model, seed):
        torch.manual_seed(seed)
        prompt, streamer = torch.randint(3, 90, (1, 4)), Collector()
        text = model.generate(prompt, max_new_tokens=12, do_sample=do_sample, streamer=streamer)
        return text.tolist(), streamer.tokens, torch.rand(()).item()

    plain, shared = decoder
    assert [generate(shared, seed) for seed in range(4)] == [generate(plain, seed) for seed in range(4)]


def test_callers_that_generate_at_once_each_get_their_own_text(decoder):
    plain, shared = decoder
    calls = [
        {"inputs": torch.randint(3, 90, (1, 4)), "max_new_tokens": 8, "eos_token_id": [2, 5, 7]}
        for _ in range(6)
    ]
    for texts in together(shared.generate, calls, rounds=3):
        assert [text.tolist() for text in texts] == [plain.generate(**call).tolist() for call in calls]
