"""What a GGUF converter or a merge left out or widened is refused by name, or put right."""

import pytest
import torch
from source_support import converted, finish_gguf, refusal, under, write_gguf
from support import convert, save, toy_model

from comfy_w6a8.ops.sources import open_source

TEXT = bytes(range(256))


def wan(blocks=4):
    layers = ["text_embedding.0", "time_embedding.0", "head.head"]
    layers += [f"blocks.{i}.{name}" for i in range(blocks) for name in ("ffn.0", "ffn.2", "self_attn.q")]
    state = {f"{layer}.weight": torch.randn(64, 64) for layer in layers}
    return state | {"head.modulation": torch.randn(1, 2, 64), "patch_embedding.weight": torch.randn(64, 4, 1, 2, 2)}


def without(state, start):
    return {name: tensor for name, tensor in state.items() if not name.startswith(start)}


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_wan_gguf_without_its_5d_weight(tmp_path, capsys, prefix):
    state = {prefix + name: tensor for name, tensor in without(wan(), "patch_embedding").items()}
    write_gguf(tmp_path / "a.gguf", state, "wan")
    message = refusal(tmp_path / "a.gguf", capsys)
    assert "a.gguf" in message and f"lacks {prefix}patch_embedding.weight" in message and "complete copy" in message


@pytest.mark.parametrize("layer", ["vace_patch_embedding", "x_embedder.proj", "img_in", "frame_packer.proj_2x"])
def test_a_bias_whose_weight_is_gone_in_any_family(tmp_path, capsys, layer):
    write_gguf(tmp_path / "a.gguf", toy_model() | {f"{layer}.bias": torch.ones(64)})
    assert f"lacks {layer}.weight" in refusal(tmp_path / "a.gguf", capsys)


@pytest.mark.parametrize("gone", ["blocks.0.self_attn.q.weight", "blocks.2.ffn.2.weight", "blocks.2"])
def test_a_gap_in_the_blocks(tmp_path, capsys, gone):
    assert f" {gone}, " in refusal(save(without(wan(), gone), tmp_path / "a.safetensors"), capsys)


def attention(parts):
    return {f"blocks.{i}.attn.to_{x}.weight": torch.randn(64, 64) for i in range(2) for x in parts}


def test_an_attention_without_the_keys_that_another_has(tmp_path, capsys):
    path = save(without(attention("qkv"), "blocks.1.attn.to_k"), tmp_path / "a.safetensors")
    assert "lacks blocks.1.attn.to_k.weight" in refusal(path, capsys)


WHOLE = {
    "Wan": wan,
    "attention that has no to_k in any block": lambda: attention("qv"),
    "a last block with less": lambda: without(wan(), "blocks.3.self_attn"),
    "a block of another kind": lambda: without(wan(), "blocks.1.self_attn") | {"blocks.1.mix.weight": torch.ones(4)},
    "two kinds of block": lambda: without(wan(6), ("blocks.1.self_attn", "blocks.3.self_attn")),
    "an unknown family with a gap": lambda: without(toy_model(5, 64), ("blocks.1.norm", "blocks.3")),
    "Hunyuan3D, of Flux's blocks": lambda: (
        toy_model(width=64)
        | {"double_blocks.0.img_attn.norm.key_norm.scale": torch.ones(4), "time_in.in_layer.weight": torch.ones(4, 4)}
    ),
    "biases that need no weight": lambda: (
        toy_model(width=64)
        | dict.fromkeys(("convs.0.1.bias", "lm_head.bias", "conv.bias", "conv.parametrizations.weight.original0"))
    ),
}


@pytest.mark.parametrize("case", WHOLE)
def test_a_whole_model_converts(tmp_path, case):
    state = {name: torch.ones(4) if tensor is None else tensor for name, tensor in WHOLE[case]().items()}
    assert convert(save(state, tmp_path / "a.safetensors"), "--dry-run") == 0


def gguf_with(path, name, values):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "pig")
    for key, tensor in (toy_model(1, 64, torch.float32) | {name: values}).items():
        writer.add_tensor(key, tensor.numpy())
    finish_gguf(writer)
    return path


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("tokenizer_json", torch.float32),
        ("spiece_model", torch.float16),
        ("tekken_model", torch.int32),
        ("text_encoders.mt5xl.spiece_model", torch.int16),
        ("tokenizer_json", torch.int8),
    ],
)
def test_a_tokenizer_is_written_as_bytes(tmp_path, name, dtype):
    path = gguf_with(tmp_path / "a.gguf", name, torch.tensor(list(TEXT)).to(dtype))
    assert converted(path, tmp_path)[name].numpy().tobytes() == TEXT


def test_a_tokenizer_beside_the_names_of_llama_cpp(tmp_path):
    state = {"token_embd.weight": torch.ones(4, 32), "tekken_model": torch.tensor(list(TEXT))}
    write_gguf(tmp_path / "a.gguf", state, "llama")
    assert open_source(tmp_path / "a.gguf").tensors["tekken_model"].read().numpy().tobytes() == TEXT


def test_a_loader_does_not_map_a_file_whose_tokenizer_is_floats(tmp_path):
    state = toy_model() | under("text_encoders", {"spiece_model": torch.tensor(list(TEXT)).bfloat16()})
    source = open_source(save(state, tmp_path / "a.safetensors"))
    assert not source.native and source.tensors["text_encoders.spiece_model"].read().numpy().tobytes() == TEXT


@pytest.mark.parametrize("value", [0.5, 256, -1, float("nan")])
def test_a_tokenizer_whose_values_are_no_bytes(tmp_path, capsys, value):
    path = gguf_with(tmp_path / "a.gguf", "tokenizer_json", torch.tensor([123.0, value]))
    assert "tokenizer_json was rounded or is damaged" in refusal(path, capsys)


def test_a_tokenizer_that_was_cast_to_fp8(tmp_path, capsys):
    state = toy_model() | {"spiece_model": torch.tensor(list(TEXT)).to(torch.float8_e4m3fn)}
    assert "spiece_model was rounded" in refusal(save(state, tmp_path / "a.safetensors"), capsys)
