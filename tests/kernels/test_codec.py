import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import needs_kitchen_oracle

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Packed, codec, eager
from comfy_w6a8.ops import W6A8Error, quantize_weight
from comfy_w6a8.ops.quantize import quantizer
from comfy_w6a8.ops.tensor import layout
from testbed.metrics import relative_error


@given(st.integers(1, 5), st.integers(1, 9), st.integers(0, 2**31))
def test_packing_round_trips(rows, blocks, seed):
    codes = torch.randint(64, (rows, 32 * blocks), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    packed = codec.pack(codes)
    assert packed.shape == (rows, 24 * blocks)
    assert torch.equal(codec.unpack(packed), codes)


def test_packed_bytes_are_those_of_the_format():
    codes = torch.tensor([[0x01, 0x12, 0x23, 0x34, 0x3F, 0, 0, 0x2A]], dtype=torch.uint8)
    assert codec.pack(codes).numpy().tobytes().hex() == "21430fa0e483"


@pytest.mark.parametrize("size", [64, 256])
def test_rotation_is_its_own_inverse(size):
    x = torch.randn(3, 512)
    rotated = codec.rotate(x, size)
    assert relative_error(rotated, x) > 1
    assert relative_error(codec.rotate(rotated, size), x) < 1e-6


@needs_kitchen_oracle
def test_every_code_under_every_scale_decodes_as_in_kitchen():
    from comfy_kitchen.backends.eager.w4a8_int8 import _dequant_int4_grouped_to_int8

    scales = torch.tensor([b for b in range(256) if b & 127 != 127], dtype=torch.uint8)[:, None].repeat(1, 4)
    codes = codec.pack(torch.arange(64, dtype=torch.uint8).repeat(254, 1))
    expected = _dequant_int4_grouped_to_int8(codes, scales.view(torch.float8_e4m3fn), None, 16)
    assert torch.equal(eager.decode(Packed(codes, scales, torch.ones(254), 16, 64)), expected)


@needs_kitchen_oracle
@pytest.mark.parametrize(("group_size", "rotation"), [(16, 256), (32, 64), (48, 256), (64, 256), (128, 256)])
@pytest.mark.parametrize("scale_dtype", [torch.float8_e4m3fn, torch.float32])
def test_weights_from_kitchen_dequantize_bit_for_bit(group_size, rotation, scale_dtype):
    theirs = layout.QuantizedTensor.from_float(
        torch.randn(40, 768), "AsymW4A8Int8Layout",
        bits=6, group_size=group_size, convrot_groupsize=rotation, scale_dtype=scale_dtype,
    )  # fmt: skip
    assert torch.equal(layout.wrap(layout.unwrap(theirs), torch.float32).dequantize(), theirs.dequantize())


@needs_kitchen_oracle
@pytest.mark.parametrize(("effort", "limit"), [("fast", 0.975), ("best", 0.96)])
def test_error_is_below_kitchens(effort, limit):
    weight = torch.randn(96, 1024)
    theirs = layout.QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", bits=6).dequantize()
    ours = quantize_weight(weight, effort=effort).dequantize()
    assert relative_error(ours, weight) < limit * relative_error(theirs, weight)


@given(st.sampled_from([16, 32, 64]), st.sampled_from([64, 256, 640]), st.integers(-15, 15), st.integers(0, 99))
def test_quantizing_any_magnitude_reports_its_true_error(group_size, k, exponent, seed):
    weight = torch.randn(9, k, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    packed, error = quantizer.quantize(weight, group_size, "fast")
    assert 0.012 < error < 0.032
    assert float(error) == pytest.approx(relative_error(kernels.dequantize(packed), weight), rel=1e-3)
    assert (codec.scale_values(packed.group_scales) > 0).all()


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_zero_rows_stay_zero(effort):
    weight = torch.randn(4, 256)
    weight[2] = 0
    restored = quantize_weight(weight, effort=effort).dequantize()
    assert not restored[2].any()
    assert relative_error(restored, weight) < 0.022


def test_stochastic_rounding_keeps_a_change_far_below_one_step():
    base = quantize_weight(torch.randn(128, 1024), effort="best").dequantize()
    change = torch.randn_like(base) * 0.005
    moved = kernels.dequantize(quantizer.quantize(base + change, effort="best", seed=1)[0]) - base
    assert float((moved * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("weight", "group_size", "message"),
    [
        (torch.ones(8, 256), 8, "group size 8"),
        (torch.ones(8, 256), 24, "group size 24"),
        (torch.ones(8, 96), 16, "multiple of 64"),
        (torch.ones(8, 4, 256), 16, "no weight"),
        (torch.full((8, 256), float("nan")), 16, "NaN"),
    ],
)
def test_bad_weights_are_refused(weight, group_size, message):
    with pytest.raises(W6A8Error, match=message):
        quantize_weight(weight, group_size)
