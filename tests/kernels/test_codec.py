import pytest
import torch
from comfy_kitchen.backends.eager import w4a8_int8
from hypothesis import given
from hypothesis import strategies as st
from support import needs_kitchen_oracle, needs_odd_widths
from weight_support import every_code_under_every_scale

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import codec, eager
from comfy_w6a8.kernels.selftest import random_weight
from comfy_w6a8.kernels.types import DispatchKey
from comfy_w6a8.ops import W6A8Error, quantize_weight
from comfy_w6a8.ops.formats import W3A8, W5A8, W6A8, Entry, dense_weight
from comfy_w6a8.ops.quantize import quantizer
from comfy_w6a8.ops.quantize.encoding import Task
from comfy_w6a8.ops.tensor import layout
from testbed.metrics import relative_error

WIDTHS = st.sampled_from(sorted(codec.PLANES))
FIVE, THREE = (pytest.param(bits, marks=needs_odd_widths) for bits in (5, 3))


def random_codes(bits, rows, k, seed):
    return torch.randint(1 << bits, (rows, k), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))


@given(WIDTHS, st.integers(1, 5), st.integers(1, 9), st.integers(0, 2**31))
def test_packing_round_trips(bits, rows, blocks, seed):
    codes = random_codes(bits, rows, 32 * blocks, seed)
    packed = codec.pack(codes, bits)
    assert packed.shape == (rows, 4 * bits * blocks)
    assert torch.equal(codec.unpack(packed, bits), codes)


@given(WIDTHS, st.integers(1, 4), st.data())
def test_each_bit_of_a_code_has_its_place_in_a_plane(bits, blocks, data):
    k, low = 64 * blocks, 2 if bits == 3 else 4
    column, bit = data.draw(st.integers(0, k - 1)), data.draw(st.integers(0, bits - 1))
    codes = torch.zeros(1, k, dtype=torch.uint8)
    codes[0, column] = 1 << bit
    place = column * low + bit if bit < low else k * low + column * (bits - low) + bit - low
    assert int.from_bytes(codec.pack(codes, bits).numpy().tobytes(), "little") == 1 << place


@needs_odd_widths
@given(WIDTHS, st.integers(1, 5), st.integers(1, 4), st.integers(0, 2**31))
def test_packing_is_kitchens(bits, rows, blocks, seed):
    from comfy_kitchen.tensor.w4a8_packed import _pack_codes

    codes = random_codes(bits, rows, 64 * blocks, seed)
    assert torch.equal(codec.pack(codes, bits), _pack_codes(codes.int(), bits))


@pytest.mark.parametrize(
    ("bits", "codes", "expected"),
    [
        (6, [0x01, 0x12, 0x23, 0x34, 0x3F, 0, 0, 0x2A], "21430fa0e483"),
        (5, [0x01, 0x12, 0x03, 0x14, 0x1F, 0, 0, 0x1A], "21430fa09a"),
        (3, [1, 2, 3, 4, 7, 0, 0, 6], "398398"),
    ],
)
def test_packed_bytes_are_those_of_the_format(bits, codes, expected):
    assert codec.pack(torch.tensor([codes], dtype=torch.uint8), bits).numpy().tobytes().hex() == expected


@given(st.sampled_from([16, 32, 64]), st.integers(1, 3), st.integers(1, 3), st.integers(0, 2**31))
def test_five_bits_widen_to_six_with_the_same_values(group_size, experts, blocks, seed):
    codes = codec.pack(random_codes(5, 4 * experts, 64 * blocks, seed), 5)
    narrow = random_weight(DispatchKey(codes.device, torch.float32, 64, bits=5), len(codes), 64 * blocks, group_size)
    wide = W5A8.widened_codes(codes.view(experts, 4, -1)).flatten(0, 1)
    assert torch.equal(eager.decode(narrow._replace(codes=wide, bits=6)), eager.decode(narrow._replace(codes=codes)))


@pytest.mark.parametrize("size", [64, 256])
def test_rotation_is_its_own_inverse(size):
    x = torch.randn(3, 512)
    rotated = codec.rotate(x, size)
    assert relative_error(rotated, x) > 1
    assert relative_error(codec.rotate(rotated, size), x) < 1e-6


@needs_kitchen_oracle
@pytest.mark.parametrize("bits", [6, FIVE, 4, THREE])
def test_every_code_under_every_scale_decodes_as_in_kitchen(bits):
    weight = every_code_under_every_scale(bits)
    scales = weight.group_scales.view(torch.float8_e4m3fn)
    expected = w4a8_int8._dequant_int4_grouped_to_int8(weight.codes, scales, weight.codebook, 16)
    assert torch.equal(eager.decode(weight), expected)


@needs_kitchen_oracle
@pytest.mark.parametrize(("group_size", "rotation"), [(16, 256), (32, 64), (48, 256), (64, 256), (128, 256)])
@pytest.mark.parametrize("scale_dtype", [torch.float8_e4m3fn, torch.float32])
@pytest.mark.parametrize("bits", [6, FIVE, THREE])
def test_weights_from_kitchen_dequantize_bit_for_bit(bits, group_size, rotation, scale_dtype):
    theirs = layout.QuantizedTensor.from_float(
        torch.randn(40, 768), "AsymW4A8Int8Layout",
        bits=bits, group_size=group_size, convrot_groupsize=rotation, scale_dtype=scale_dtype,
    )  # fmt: skip
    assert torch.equal(layout.wrap(layout.unwrap(theirs), torch.float32).dequantize(), theirs.dequantize())


@needs_kitchen_oracle
@pytest.mark.parametrize(("effort", "limits"), [("fast", {6: 0.975, 5: 0.97}), ("best", {6: 0.96, 5: 0.96})])
@pytest.mark.parametrize("bits", [6, FIVE])
def test_error_is_below_kitchens(bits, effort, limits):
    weight = torch.randn(96, 1024)
    theirs = layout.QuantizedTensor.from_float(weight, "AsymW4A8Int8Layout", bits=bits).dequantize()
    ours = quantize_weight(weight, effort=effort, bits=bits).dequantize()
    assert relative_error(ours, weight) < limits[bits] * relative_error(theirs, weight)


@given(st.sampled_from([16, 32, 64]), st.sampled_from([64, 256, 640]), st.integers(-15, 15), st.integers(0, 99))
@pytest.mark.parametrize("bits", [6, 5])
def test_quantizing_any_magnitude_reports_its_true_error(bits, group_size, k, exponent, seed):
    weight = torch.randn(9, k, generator=torch.Generator().manual_seed(seed)) * 10.0**exponent
    packed, error = quantizer.quantize(weight, group_size, "fast", bits=bits)
    assert 0.012 < error * 2.0 ** (bits - 6) < 0.032
    assert float(error) == pytest.approx(relative_error(kernels.dequantize(packed), weight), rel=1e-3)
    assert (codec.scale_values(packed.group_scales) > 0).all()


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_zero_rows_stay_zero(effort):
    weight = torch.randn(4, 256)
    weight[2] = 0
    restored = quantize_weight(weight, effort=effort).dequantize()
    assert not restored[2].any()
    assert relative_error(restored, weight) < 0.022


def encoded(kind, weight, **task):
    """What a format writes, and what that decodes to."""
    result = kind.encode(weight, Task("layer", "fast", weight.device, **task))
    return result, dense_weight("layer", {part: Entry.of(t) for part, t in result.tensors.items()}).read().float()


@pytest.mark.parametrize("kind", [W5A8(16, 256), W5A8(32, 64), W5A8(64, 256), W3A8(16, 256)], ids=str)
def test_a_format_has_its_typical_error(kind):
    result, restored = encoded(kind, weight := torch.randn(64, 1024))
    assert result.error == pytest.approx(kind.typical_error, rel=0.02)
    assert result.error == pytest.approx(relative_error(restored, weight), rel=0.01)


@needs_odd_widths
@pytest.mark.parametrize("kind", [W5A8(32, 256), W3A8(16, 256)], ids=str)
def test_kitchen_reads_what_the_pack_writes(kind):
    result, restored = encoded(kind, torch.randn(16, 512))
    parts = [result.tensors.get(f"weight{part}") for part in ("", "_s_rel", "_s_channel", "_codebook")]
    theirs = w4a8_int8.dequantize_w4a8_int8_weight(*parts, group_size=kind.group_size, output_dtype=torch.float32)
    assert torch.equal(theirs.bfloat16().float(), restored)


def test_calibration_lowers_the_output_error_at_five_bits():
    weight, x = torch.randn(64, 256), torch.randn(2048, 256) * torch.logspace(-1, 1, 256)
    plain, calibrated = (encoded(W5A8(16, 256), weight, hessian=h)[1] for h in (None, (x.T @ x)[None]))
    assert relative_error(x @ calibrated.T, x @ weight.T) < 0.7 * relative_error(x @ plain.T, x @ weight.T)


@pytest.mark.parametrize("kind", [W6A8(16, 256), W5A8(16, 256), W3A8(16, 256)], ids=str)
def test_stochastic_rounding_keeps_a_change_far_below_one_step(kind):
    base = encoded(kind, torch.randn(128, 1024))[1]
    change = torch.randn_like(base) * kind.typical_error / 4
    moved = encoded(kind, base + change, stochastic=True)[1] - base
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
