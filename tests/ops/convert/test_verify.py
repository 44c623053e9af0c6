import pytest
import torch
from safetensors.torch import load_file
from source_support import UP, comfy_layer, converted, under, write_gguf
from support import convert, needs_kitchen_oracle, save, toy_model

from comfy_w6a8.ops.formats import marker_tensor


@pytest.fixture
def state():
    return toy_model()


@pytest.fixture
def source(tmp_path, state):
    return save(state, tmp_path / "source.safetensors")


def test_our_own_files_alone_and_against_their_sources(tmp_path, capsys, state):
    save(state, tmp_path / "in" / "a.safetensors")
    write_gguf(tmp_path / "in" / "b.gguf", state)
    assert convert(tmp_path / "in", "-o", tmp_path / "out", "--effort", "fast") == 0
    assert convert("--verify", tmp_path / "out") == 0
    assert (
        capsys.readouterr().out.count(
            "4 W6A8 group 16 layers, sound structure, finite values, all 22 checksums match\n"
        )
        == 2
    )
    assert convert(tmp_path / "in", "--verify", tmp_path / "out") == 0
    assert capsys.readouterr().out.count("mean 1.9") == 2


@needs_kitchen_oracle
def test_a_file_of_another_converter(tmp_path, capsys, state, source):
    other = dict(state)
    for layer, case in ((UP, "w6a8"), ("blocks.1.up", "w4a8"), ("blocks.1.down", "int8 convrot")):
        other |= under(layer, comfy_layer(case, state[f"{layer}.weight"])[0])
    other[f"{UP}.comfy_quant"] = marker_tensor({"format": "asym_w4a8_int8"})
    other[f"{UP}.weight_s_rel"] = other[f"{UP}.weight_s_rel"].view(torch.uint8)
    del other["out.weight"]
    assert convert(source, "--verify", save(under("model.diffusion_model", other), tmp_path / "b.safetensors")) == 0
    printed = capsys.readouterr().out
    assert all(f"1 {name} layer" in printed for name in ("W6A8 group 16", "W4A8", "INT8 convrot"))
    assert "leaves out 1 " in printed and "1 layer of another width" in printed


def nan_byte(scales):
    scales.view(torch.uint8)[3, 3] = 0x7F
    return scales.view(torch.uint8)


@pytest.mark.parametrize(
    ("part", "damage", "needs_source", "message"),
    [
        ("weight_s_rel", nan_byte, False, "NaN"),
        ("weight_s_channel", lambda scales: scales / 0, False, "NaN or infinite"),
        ("weight_s_channel", lambda scales: scales[1:], False, "shape (511,)"),
        ("weight", lambda codes: codes.roll(1, 1), True, "far from"),
        ("weight_s_channel", lambda scales: scales * 1.1, True, "far from"),
        ("comfy_quant", lambda _: marker_tensor({"format": "w6a8_int8", "convrot_groupsize": 64}), True, "far from"),
        ("bias", torch.zeros_like, True, "far from"),
        ("bias", lambda _: None, True, "lacks"),
    ],
)
def test_damage_is_found_and_named(tmp_path, capsys, source, part, damage, needs_source, message):
    state = converted(source, tmp_path)
    state[f"{UP}.{part}"] = damage(state[f"{UP}.{part}"].clone())
    path = save({name: tensor for name, tensor in state.items() if tensor is not None}, tmp_path / "bad.safetensors")
    assert convert("--verify", path) == (0 if needs_source else 1)
    assert convert(source, "--verify", path) == 1
    errors = capsys.readouterr().err
    assert "bad.safetensors" in errors and UP in errors and message in errors


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(UP, "transformer_blocks.0.attn2.to_k", "must not be packed"), (UP, "layers.0.mlp.gate_proj", "names")],
)
def test_a_file_that_stock_comfyui_would_misread(tmp_path, capsys, source, old, new, message):
    converted(source, tmp_path)
    state = {name.replace(old, new): tensor for name, tensor in load_file(tmp_path / "result.safetensors").items()}
    assert convert("--verify", save(state | {"embed_tokens.weight": torch.ones(2)}, tmp_path / "bad.safetensors")) == 1
    assert message in capsys.readouterr().err


def test_a_file_without_six_bit_layers(source, capsys):
    assert convert("--verify", source) == 1
    assert "no W6A8 layer" in capsys.readouterr().err
