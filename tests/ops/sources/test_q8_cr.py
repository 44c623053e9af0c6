"""A Q8_CR GGUF is an INT8 convrot model in another container."""

import pytest
import torch
from source_support import UP, assert_matches, comfy_layer, converted, refusal, two_layers, under, write_q8_cr
from support import save


def layer(case="int8 convrot", rows=128):
    return comfy_layer(case, torch.randn(rows, 256))


@pytest.mark.parametrize("target", ["auto", "int8", "w4a8"])
def test_it_converts_as_the_safetensors_file_does(tmp_path, target):
    state = two_layers(layer()[0]) | {"blocks.0.plain.weight": torch.randn(64, 256).half()}
    files = write_q8_cr(tmp_path / "a.gguf", state), save(state, tmp_path / "a.safetensors")
    found, wanted = (
        {name: tensor.clone() for name, tensor in converted(file, tmp_path, "--format", target).items()}
        for file in files
    )
    assert found.keys() == wanted.keys()
    assert torch.equal(found[f"{UP}.weight"], state[f"{UP}.weight"]) == (target == "int8")
    for name in [name for name in wanted if not name.endswith(".comfy_quant")]:
        assert torch.equal(found[name].view(torch.uint8), wanted[name].view(torch.uint8)), name


def test_a_rotated_weight(tmp_path):
    parts, weight = layer()
    path = write_q8_cr(tmp_path / "a.gguf", two_layers(parts))
    assert_matches(converted(path, tmp_path), two_layers({"weight": weight}))


def test_the_first_converter_said_convrot_of_weights_that_it_had_not_rotated(tmp_path):
    parts, weight = layer("int8 rows")
    marker = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 256, "per_row": True}
    path = write_q8_cr(tmp_path / "a.gguf", two_layers(parts), marker)
    assert_matches(converted(path, tmp_path), two_layers({"weight": weight}))


@pytest.mark.parametrize(
    ("marker", "cause"),
    [({"format": "int4_cr", "backing": "w4a4"}, "int4_cr"), ("{", "not JSON"), ("", "not JSON"), (7, "not text")],
)
def test_a_marker_that_is_not_read(tmp_path, capsys, marker, cause):
    message = refusal(write_q8_cr(tmp_path / "a.gguf", two_layers(layer()[0]), marker), capsys)
    assert "a.gguf" in message and f"layer {UP}" in message and cause in message


@pytest.mark.parametrize("part", ["weight", "weight_scale"])
def test_a_missing_tensor(tmp_path, capsys, part):
    state = two_layers(layer()[0])
    del state[f"{UP}.{part}"]
    assert f"layer {UP}: its {part} is missing" in refusal(write_q8_cr(tmp_path / "a.gguf", state), capsys)


def test_a_packed_tensor_that_is_no_weight(tmp_path, capsys):
    parts, _ = layer()
    state = two_layers(parts) | {"table": parts["weight"], "table_scale": parts["weight_scale"]}
    path = write_q8_cr(tmp_path / "a.gguf", state, fields=lambda w: w.add_string("comfy.gguf.quant.table", "{}"))
    assert "table is packed" in refusal(path, capsys)


def test_a_text_encoder_under_the_names_of_llama_cpp(tmp_path):
    parts, weight = layer(rows=64)
    state = {"token_embd.weight": torch.ones(4, 32)} | under("blk.0.attn_q", parts) | under("blk.0.attn_v", parts)
    path = write_q8_cr(tmp_path / "a.gguf", state, architecture="llama", fields=lambda w: w.add_head_count(1))
    wanted = {"q_proj.weight": torch.cat([weight[::2], weight[1::2]]), "v_proj.weight": weight}
    wanted = under("model.layers.0.self_attn", wanted) | {"model.embed_tokens.weight": torch.ones(4, 32)}
    assert_matches(converted(path, tmp_path), wanted)
