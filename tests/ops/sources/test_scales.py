"""A scale is applied or refused, whatever its name. It is never left behind."""

import pytest
import torch
from source_support import DOWN, UP, assert_matches, checkpoint, converted, refusal, two_layers, under
from support import save, toy_model

from comfy_w6a8.ops.formats import decoding
from comfy_w6a8.ops.sources import open_source

E4M3 = torch.float8_e4m3fn
SDNQ = {"quant_method": "sdnq", "weights_dtype": "float8_e4m3fn", "use_hadamard": False}


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(decoding, "_PIECE", 1)


def scaled(dtype=E4M3, groups=1, rows=320):
    """Codes [n, groups, size], their scales [n, groups, 1], and the weight that they stand for."""
    weight = torch.randn(rows, groups, 256 // groups) * torch.rand(rows, groups, 1).add(0.1) * 0.05
    scale = weight.abs().amax(2, keepdim=True) / (127 if dtype == torch.int8 else 448)
    codes = ((weight / scale).round() if dtype == torch.int8 else weight / scale).to(dtype)
    return codes, scale, (codes.float() * scale).flatten(1)


def both(weight):
    return {f"{UP}.weight": weight, f"{DOWN}.weight": weight}


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
@pytest.mark.parametrize("layout", ["rows", "groups", "turned", "turned square"])
def test_sdnq(tmp_path, dtype, layout):
    codes, scale, wanted = scaled(dtype, 4 if layout == "groups" else 1, 256 if "square" in layout else 320)
    parts = {"weight": codes.squeeze(1), "scale": scale.squeeze(1)}
    if "turned" in layout:
        parts = {part: tensor.T for part, tensor in parts.items()}
    norm = {"blocks.0.norm.scale": torch.randn(256)}
    folder = checkpoint(tmp_path / "m", two_layers(parts) | norm, SDNQ | {"use_quantized_matmul": "turned" in layout})
    assert_matches(converted(folder, tmp_path), both(wanted) | norm)


@pytest.mark.parametrize(
    ("config", "parts", "cause"),
    [
        ({"use_hadamard": True}, {}, "use_hadamard"),
        ({"modules_quant_config": {"up": {"use_hadamard": True}}}, {}, "use_hadamard"),
        ({"use_quantized_matmul": True}, {"scale": torch.tensor(0.01)}, "its scale"),
        ({}, {"zero_point": torch.ones(320, 1)}, "zero_point"),
        ({}, {"svd_up": torch.ones(320, 4)}, "svd_up"),
        ({}, {"weight": torch.ones(320, 256).half()}, "float16"),
        ({}, {"weight": torch.ones(320 * 128).byte()}, "uint8"),
        ({"quant_method": "other"}, {}, "'other'"),
    ],
)
def test_sdnq_that_is_not_read(tmp_path, capsys, config, parts, cause):
    codes, scale, _ = scaled()
    state = two_layers({"weight": codes[:, 0], "scale": scale[:, 0]} | parts)
    message = refusal(checkpoint(tmp_path / "m", state, SDNQ | config), capsys)
    assert cause in message and "layer blocks.0." in message and "original" in message


@pytest.mark.parametrize(
    ("part", "shape"), [("scale", (320, 1)), ("scales", (320,)), ("weight_scales", (320, 1)), ("w_scale", ())]
)
def test_other_spellings_without_a_config(tmp_path, part, shape):
    codes, scale, _ = scaled()
    scale = scale[:, 0] if shape else scale.max()
    state = two_layers({"weight": codes[:, 0], part: scale.view(shape)})
    assert_matches(converted(save(state, tmp_path / "a.safetensors"), tmp_path), both(codes[:, 0].float() * scale))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (f"{UP}.scale", torch.full((4, 2), 0.01)),
        (f"{UP}.scale", torch.full((1, 256), 0.01)),
        (f"{UP}.scale", torch.tensor(900.0)),
        (f"{UP}.scale", torch.ones(512, 1).to(E4M3)),
        (f"{UP}.scale_inv", torch.tensor(0.01)),
        (f"{UP}.zero_point", torch.ones(512, 1).to(E4M3)),
        (f"{UP}.SCB", torch.ones(512)),
        (f"{UP}.weight.absmax", torch.ones(512)),
        (f"{UP}.weight_quantizer._amax", torch.ones(())),
        (f"{UP}_scale", torch.ones(())),
        (f"scales.{UP}.weight", torch.ones(())),
    ],
)
def test_a_possible_scale_of_an_fp8_weight_is_named(tmp_path, capsys, name, tensor):
    state = {key: value for key, value in toy_model(dtype=E4M3).items() if key.startswith("blocks.0")}
    message = refusal(save(state | {name: tensor}, tmp_path / "a.safetensors"), capsys)
    assert f"layer {UP}:" in message and name.removeprefix(f"{UP}.") in message and "original" in message


@pytest.mark.parametrize(
    ("codes", "scale"),
    [("weight._data", "weight._scale"), ("W_q", "zero"), ("_weight_qdata", "_weight_scale"), ("float8_data", "scale")],
    ids=["quanto", "HQQ", "torchao", "flux-fp8-api"],
)
@pytest.mark.parametrize("dtype", [E4M3, torch.uint8])
def test_codes_that_are_not_called_weight(tmp_path, capsys, codes, scale, dtype):
    packed = under("blocks.0.gate", {codes: torch.ones(64, 256).to(dtype), scale: torch.ones(64, 1)})
    message = refusal(save(toy_model() | packed, tmp_path / "a.safetensors"), capsys)
    assert f"blocks.0.gate.{scale} may be a scale" in message


def test_a_layer_that_lost_its_scale(tmp_path, capsys):
    state = toy_model(dtype=E4M3) | {"blocks.1.up.scale": torch.tensor(0.01)}
    assert f"layer {UP}: its FP8 weight was scaled" in refusal(save(state, tmp_path / "a.safetensors"), capsys)


@pytest.mark.parametrize(("dtype", "others"), [(torch.bfloat16, torch.float32), (E4M3, E4M3), (E4M3, torch.float32)])
def test_the_scales_of_an_ordinary_model_are_its_own(tmp_path, dtype, others):
    shapes = {"blocks.0.key_norm.scale": (64,), "logit_scale": (), "blocks.0.layer_scale": (256,)}
    if dtype != E4M3 or others == E4M3:
        shapes[f"{UP}_scale"] = (512,)
    state = toy_model(dtype=dtype) | {name: torch.randn(shape).add(3).to(others) for name, shape in shapes.items()}
    state |= {name: torch.randn(6, 256).to(dtype) for name in ("text_projection", "blocks.0.scale_shift_table")}
    assert_matches(converted(save(state, tmp_path / "a.safetensors"), tmp_path), state)
    assert UP in open_source(tmp_path / "result.safetensors").stored
