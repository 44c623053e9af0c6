"""Every linear kernel that runs here against the definitions. `test_compile` runs it in Triton's interpreter too."""

import importlib
import os
from itertools import product

import pytest
import torch
from support import DEVICE, has_free_vram, needs_gpu
from weight_support import every_code_under_every_scale

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Fusion, Packed, codec, dispatch, eager, operands
from comfy_w6a8.kernels.selftest import random_weight
from comfy_w6a8.kernels.torch_ops import joined_linear
from comfy_w6a8.kernels.types import ACTIVATIONS, HALVING, NORMS, Call, DispatchKey, spans
from testbed.metrics import relative_error

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
# The interpreter has no BF16.
DTYPES = [torch.float16, torch.float32] if INTERPRETED else [torch.bfloat16, torch.float16, torch.float32]
KEY = DispatchKey(DEVICE, DTYPES[0])
BACKENDS = dispatch.survey(KEY)[0]
KERNELS = {name: kernel for backend in BACKENDS.values() for name, kernel in backend.linear_kernels(KEY).items()}
OWN = [name for name in BACKENDS if name not in ("eager", "kitchen")]
# Outputs are rounded to their type, and a rotation in TF32 or BF16 moves some activations by one INT8 step.
TOLERANCE = {"eager": 0.005, "cuda": 0.005, "triton": 0.008, "kitchen": 0.02}


@pytest.fixture(params=KERNELS)
def kernel(request, monkeypatch):
    if INTERPRETED:  # there the first-use check takes longer than all these tests, which compare with eager too
        monkeypatch.setattr("comfy_w6a8.kernels.selftest.linear_cases", lambda key: [])
    return request.param


def written_out(x, weight, bias, fusion, down=None, up=None, down_int8=None):
    """The layer from the definitions in `Fusion`, in float64, sharing only the rounding of activations with eager."""
    shape = x.shape[:-1]
    x = x.double().reshape(-1, x.shape[-1])

    def for_each_row(vectors):
        table = vectors.double().reshape(-1, vectors.shape[-1])
        if fusion.vector_index is not None:
            return table[fusion.vector_index.long()]
        return table.repeat_interleave(len(x) // len(table), dim=0)

    first, second = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
    if fusion.act == "gelu_tanh":
        x = x / 2 * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (x + 0.044715 * x**3)))
    elif fusion.act == "gelu":
        x = x / 2 * (1 + torch.erf(x / 2**0.5))
    elif fusion.act == "silu":
        x = x * x.sigmoid()
    elif fusion.act == "sigmoid_gate":
        x = x / (1 + torch.exp(-for_each_row(fusion.scale)))
    elif fusion.act == "swiglu":
        x = first * first.sigmoid() * second
    elif fusion.act == "geglu":
        x = first * second / 2 * (1 + torch.erf(second / 2**0.5))
    elif fusion.act in NORMS:
        x = x - x.mean(dim=1, keepdim=True) * (fusion.act == "layer_norm")
        x = x / (x.square().mean(dim=1, keepdim=True) + fusion.eps).sqrt()
        x = x * (1 if fusion.act_weight is None else fusion.act_weight) + (
            0 if fusion.act_bias is None else fusion.act_bias
        )
        x = x if fusion.scale is None else x * (1 + for_each_row(fusion.scale))
        x = x if fusion.shift is None else x + for_each_row(fusion.shift)
    if fusion.prefix is not None:
        x = torch.cat([fusion.prefix.reshape(len(x), -1), x], dim=1)

    values, scales = eager.quantize_activations(x.float(), weight.rotation)
    slabs = (eager.decode(weight.rows(span)).double() for span in spans(weight.shape[0], 2048))  # to fit a full card
    out = torch.cat([values.double() @ slab.t() for slab in slabs], dim=1) * scales[:, None] * weight.row_scales
    out = out if bias is None else out + bias
    if down_int8 is not None:
        low = (values.double() @ down_int8.codes.double().t()) * scales[:, None] * down_int8.row_scales
        out = out + low @ up.double().t()
    elif down is not None:
        out = out + x @ down.double().t() @ up.double().t()
    out = out if fusion.residual_scale is None else out * for_each_row(fusion.residual_scale)
    out = out if fusion.residual is None else out + fusion.residual.reshape(out.shape)
    return out.view(*shape, weight.shape[0])


def require(kernel, weight, dtype):
    if not KERNELS[kernel].reads(dispatch.key_of(DEVICE, dtype, weight.spec)):
        pytest.skip("it does not declare this format")
    if kernel == "kitchen" and (declined := dispatch.survey(dispatch.key_of(DEVICE, dtype, weight.spec), kernel)[1]):
        pytest.skip(declined[kernel])
    if kernel == "kitchen" and dtype == torch.float16:
        pytest.skip("comfy-kitchen's rotation overflows in FP16, so the first-use check rejects it")


def assert_close_by_row(got, expected, tolerance):
    assert ((got - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-20)).max() < tolerance


def check(kernel, x, weight, bias=None, fusion=None, slack=1, down=None, up=None, int8_down=False):
    require(kernel, weight, x.dtype)
    down_int8 = quantized(down, weight) if int8_down else None
    before, around = kernels.calls[kernel], fusion or Fusion()
    # Only CUDA multiplies by the INT8 `down`, and only where tensor cores can take its rank.
    takes_int8 = down_int8 is not None and kernel.startswith("cuda") and not len(down) % 8
    expected = written_out(x, weight, bias, around, down, up, down_int8 if takes_int8 else None)
    with kernels.use_backend(kernel):
        got = kernels.linear(x, weight, bias, fusion, None, down, up, down_int8)
    assert (got.shape, got.dtype) == (expected.shape, x.dtype)
    if x.numel():
        call = Call.of(x, [operands.layer(x, weight, bias, down, up)], around)
        assert (kernels.calls[kernel] > before) == KERNELS[kernel].suits(call)  # the tally names what really ran
        assert_close_by_row(got, expected, slack * TOLERANCE[kernel.partition("/")[0]])
    return got


def normal(*shape, dtype=DTYPES[0]):
    return torch.randn(shape, device=DEVICE).to(dtype)


def layer(n, k, group_size=16, float_scales=False, bits=6):
    key = KEY._replace(rotation=64 if k % 256 else 256, float_scales=float_scales, bits=bits)
    return random_weight(key, n, k, group_size)


def quantized(down, weight):
    return Packed.of_int8(*eager.quantize_activations(down, weight.rotation), weight.rotation)


def test_every_row_count_up_to_130(kernel):
    weight, bias = layer(136, 256), normal(136) * 0.01
    for m in (0, 1, 33, 130) if INTERPRETED else range(131):
        check(kernel, normal(m, 256), weight, bias)


@pytest.mark.parametrize("k", [64, 640, 2432, 2688, 768])
@pytest.mark.parametrize("n", [77, 264])
def test_odd_shapes(kernel, n, k):
    for m in (5,) if INTERPRETED else (1, 19, 70, 259):
        check(kernel, normal(m, k), layer(n, k), normal(n) * 0.01)


@needs_gpu
@pytest.mark.parametrize("shape", [(1100, 5376, 1024), (4096, 3000, 512), (700, 20000, 256), (130, 264, 28672)])
@pytest.mark.parametrize("bits", [6, 5, 3])
def test_many_tiles_and_long_rows(kernel, shape, bits):
    m, n, k = shape
    check(kernel, normal(m, k), layer(n, k, bits=bits), normal(n) * 0.01)


@pytest.mark.parametrize("dtype", DTYPES)
def test_activation_types(kernel, dtype):
    check(kernel, normal(40, 512, dtype=dtype), layer(136, 512), normal(136, dtype=dtype) * 0.01)


@pytest.mark.parametrize(("group_size", "float_scales"), [(32, False), (48, False), (64, False), (32, True)])
def test_group_sizes_and_float_scales(kernel, group_size, float_scales):
    for m in (9,) if INTERPRETED else (1, 9):
        check(kernel, normal(m, 3072), layer(72, 3072, group_size, float_scales))


def test_input_ranks_and_strides(kernel):
    weight = layer(72, 256)
    unaligned = normal(1025)[1:].view(4, 256)
    for x in (
        normal(256),
        normal(2, 3, 256),
        normal(2, 1, 3, 256),
        normal(256, 6).t(),
        normal(3, 512)[:, ::2],
        unaligned,
    ):
        check(kernel, x, weight)


def test_huge_fp16_values_and_zeros(kernel):
    x = (normal(20, 512).sign() * 60_000).half()
    x[3] = 0
    weight = layer(72, 512)
    check(kernel, x, weight, normal(72, dtype=torch.float16), slack=2)  # many values lie exactly between two steps
    zeros = weight._replace(codes=codec.pack(torch.full((72, 512), 32, dtype=torch.uint8, device=DEVICE)))
    with kernels.use_backend(kernel):
        assert not kernels.linear(x, zeros).any()
        assert not kernels.linear(x, weight)[3].any()


def test_a_nan_shows_in_its_row_only(kernel):
    if kernel == "kitchen":
        pytest.skip("comfy-kitchen's kernels turn a NaN into numbers")
    x = normal(4, 512)
    x[1, 300] = float("nan")
    with kernels.use_backend(kernel):
        assert kernels.linear(x, layer(72, 512)).isnan().all(dim=1).tolist() == [False, True, False, False]
        assert kernels.linear(x[1], layer(72, 512)).isnan().all()


@pytest.mark.parametrize("form", ["int8", "codebook", "uniform 4 bits", "4 bits with float scales"])
@pytest.mark.parametrize(("n", "k"), [(77, 640), (264, 1536)])
def test_int8_and_4_bit_weights(kernel, form, n, k):
    weight = layer(n, k, 32, "float" in form, 8 if form == "int8" else 4)
    weight = weight._replace(codebook=None) if "uniform" in form else weight
    down, up = normal(32, k) * 0.02, normal(n, 32) * 0.004
    for m in (5,) if INTERPRETED else (1, 19, 70, 259):
        check(kernel, normal(m, k), weight, normal(n) * 0.01)
        check(kernel, normal(m, k), weight, None, Fusion("gelu_tanh"), 3, down, up, int8_down=True)


@pytest.mark.parametrize("bits", [5, 3])
@pytest.mark.parametrize(
    ("n", "k", "group_size", "float_scales"), [(77, 320, 32, False), (264, 1536, 16, False), (72, 768, 64, True)]
)
def test_5_and_3_bit_weights(kernel, bits, n, k, group_size, float_scales):
    """At 320 columns, every other row starts on 8 bytes only."""
    if INTERPRETED and k != 320:
        pytest.skip("too slow in the interpreter")
    weight, down, up = layer(n, k, group_size, float_scales, bits), normal(32, k) * 0.02, normal(n, 32) * 0.004
    for m in (5,) if INTERPRETED else (1, 19, 70, 259):
        check(kernel, normal(m, k), weight, normal(n) * 0.01)
        check(kernel, normal(m, k), weight.rows(slice(1, None)))  # as an expert is of its bank
        gated = Fusion("layer_norm", eps=1e-6, residual=normal(m, n) * 0.02, residual_scale=normal(n))
        check(kernel, normal(m, k), weight, None, gated, 3, down, up, int8_down=True)


@pytest.mark.parametrize("act", [None, *ACTIVATIONS])
@pytest.mark.parametrize(("m", "n", "rank"), [(3, 77, 5), (150, 264, 32), (300, 520, 136)])
def test_fusions(kernel, act, m, n, rank):
    if INTERPRETED and (m > 3 or act not in (None, "gelu_tanh", "swiglu")):
        pytest.skip("too slow in the interpreter")
    x = normal(m, 1024 if act in HALVING else 512) + 0.3
    weight, norm = layer(n, 512), normal(512) if act in NORMS else None
    branch = {"down": normal(rank, 512) * 0.02, "up": normal(n, rank) * 0.02 / rank**0.5}
    residual = {"residual": normal(m, n) * 0.02, "residual_scale": normal(n)}
    gate = 4 * normal(m, 1024)[:, 512:] if act == "sigmoid_gate" else None
    for extras, lora in product(({}, residual), ({}, branch)):
        # An activation rounded to 16 bits moves many values by one INT8 step.
        check(kernel, x, weight, normal(n) * 0.01, Fusion(act, norm, 1e-6, scale=gate, **extras), slack=3, **lora)
    check(kernel, x, weight, None, Fusion(act, norm, 1e-6, scale=gate, **residual), 3, **branch, int8_down=True)


@pytest.mark.parametrize("act", NORMS)
@pytest.mark.parametrize("k", [320, 3072, 17408])
def test_modulation_and_gates_for_each_batch_item_frame_or_token(kernel, act, k):
    if INTERPRETED:
        pytest.skip("Triton leaves these to torch")
    weight, tokens = layer(136, k), 72
    index = torch.randint(0, 6, (2 * tokens,), dtype=torch.int32, device=DEVICE)
    for groups, vector_index in (((1, 1), None), ((2, 1), None), ((2, 3), None), ((2, tokens), None), ((2, 3), index)):
        scale, shift = normal(*groups, 2, k).unbind(2)  # as models make them: views of one tensor
        fusion = Fusion(
            act, normal(k), 1e-6, normal(2, tokens, 136) * 0.02, normal(*groups, 3, 136)[:, :, 1],
            act_bias=normal(k), scale=scale, shift=shift, in_place=True, vector_index=vector_index,
        )  # fmt: skip
        assert check(kernel, normal(2, tokens, k) * 3 + 1, weight, None, fusion, slack=4) is fusion.residual
    check(
        kernel,
        normal(2, tokens, k),
        weight,
        None,
        Fusion(act, eps=1e-6, residual=normal(2, tokens, 136) * 0.02),
        slack=4,
    )


@pytest.mark.parametrize("m", [1, 40, 300])
@pytest.mark.parametrize("bits", [(6, 6), (8, 4, 6), (5, 5), (6, 5), (4, 3, 5)])
@pytest.mark.parametrize("rank", [0, 16])
def test_layers_that_share_an_input(kernel, m, bits, rank):
    if INTERPRETED and (m != 40 or rank or bits in ((5, 5), (6, 5))):
        pytest.skip("too slow in the interpreter")
    x, layers, expected = normal(m, 512), [], []
    for n, width in zip((264, 77, 136), bits, strict=False):
        weight, bias = layer(n, 512, bits=width), normal(n) * 0.01
        down, up = normal(rank, 512) * 0.02, normal(n, rank) * 0.01
        require(kernel, weight, x.dtype)
        layers.append(operands.layer(x, weight, bias, down, up, quantized(down, weight)))
        down_int8 = layers[-1].down_int8 if kernel.startswith("cuda") else None
        expected.append(written_out(x, weight, bias, Fusion("silu"), down, up, down_int8))
    with kernels.use_backend(kernel):
        got = joined_linear(x, layers, Fusion("silu"))
    for part, wanted in zip(got.split([e.shape[1] for e in expected], dim=1), expected, strict=True):
        assert_close_by_row(part, wanted, 3 * TOLERANCE[kernel.partition("/")[0]])


@pytest.mark.parametrize("quantize_down", [False, True])
def test_autocast_to_another_dtype_changes_nothing(kernel, quantize_down):
    if INTERPRETED:
        pytest.skip("the interpreter has no BF16")
    x, weight = normal(200, 512), layer(136, 512)
    down, up = normal(16, 512) * 0.05, normal(136, 16) * 0.01
    with torch.autocast(DEVICE.type, torch.float16):
        check(kernel, x, weight, None, Fusion("layer_norm", eps=1e-6), 3, down, up, quantize_down)


@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu"])
def test_a_prefix_skips_the_activation(kernel, act):
    for m, columns in ((3, 48),) if INTERPRETED else ((1, 16), (3, 48), (150, 512)):
        weight, width = layer(72, 768), (768 - columns) * (2 if act == "swiglu" else 1)
        branch = {"down": normal(8, 768) * 0.02, "up": normal(72, 8) * 0.01}
        wide = normal(2, m, 2048)
        for x, extras in ((wide[..., -width:], {}), (wide[..., 1 : width + 1], {}), (wide[..., :width], branch)):
            check(kernel, x, weight, None, Fusion(act, prefix=normal(2, m, columns)), slack=3, **extras)


@needs_gpu
def test_a_branch_reads_a_long_activated_row(kernel):
    fusion = Fusion("gelu_tanh", prefix=normal(300, 3072))
    down, up = normal(32, 15360) * 0.02, normal(264, 32) * 0.1
    check(kernel, normal(300, 21504)[:, 9216:], layer(264, 15360), None, fusion, 3, down, up)


@needs_gpu
@pytest.mark.parametrize("shape", [(18432, 3072), (70001, 1088), (300, 11264), (300, 16384), (300, 16640)])
@pytest.mark.parametrize("bits", [6, 5, 3])
def test_one_row_on_a_large_weight(kernel, shape, bits):
    n, k = shape
    for dtype, group_size in zip(DTYPES, (16, 32, 64), strict=True):
        if kernel != "kitchen" or dtype != torch.float16:
            weight = layer(n, k, group_size, bits=bits)
            check(kernel, normal(1, 1, k, dtype=dtype), weight, normal(n, dtype=dtype) * 0.01)


@pytest.mark.parametrize("bits", [6, 5])
def test_a_weight_larger_than_the_scratch_goes_in_slabs(kernel, monkeypatch, bits):
    monkeypatch.setattr("comfy_w6a8.kernels.types.SCRATCH_BYTES", 256 * 320)
    dispatch._thread.choices.clear()
    gated = Fusion(residual=normal(40, 600) * 0.02, residual_scale=normal(600))
    for fusion, branch in ((None, ()), (gated, (normal(8, 320) * 0.02, normal(600, 8) * 0.01))):
        check(kernel, normal(40, 320), layer(600, 320, bits=bits), normal(600) * 0.01, fusion, 2, *branch)


@needs_gpu
@pytest.mark.parametrize(("n", "k"), [(20480, 256), (256, 20480)])
def test_more_than_2_to_the_31_elements(kernel, n, k):
    if not has_free_vram(20):
        pytest.skip("needs 20 GB of free VRAM")
    x, weight = normal(200, k).repeat(540, 1), layer(n, k)
    with kernels.use_backend(kernel):
        last = kernels.linear(x, weight)[-200:]
    with kernels.use_backend("eager"):
        assert relative_error(last, kernels.linear(x[:200], weight)) < TOLERANCE[kernel.partition("/")[0]]


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize("bits", [3, 4, 5, 6])
def test_decoding_is_exact_for_every_code_and_scale(backend, bits):
    exhaustive = every_code_under_every_scale(bits, DEVICE)
    ragged = layer(37, 2688, 48, bits=bits), layer(37, 320, bits=bits), layer(37, 768, 32, True, bits)
    for weight in (exhaustive, exhaustive._replace(codebook=None), *ragged):
        assert torch.equal(BACKENDS[backend].operations["decode"](weight), eager.decode(weight))


def prepared(backend, x, rotation):
    """The INT8 activations and their row scales, from the backend's first launch."""
    values, scales = torch.empty_like(x, dtype=torch.int8), x.new_empty(len(x), dtype=torch.float32)
    module = importlib.import_module(f"comfy_w6a8.kernels.{backend}.prepare")
    if backend == "triton":
        module.prepare(x, values, scales, Packed.of_int8(values, scales, rotation), values)
    else:
        prepare = module.Prepare(DEVICE.index, x.dtype, *x.shape, rotation)
        prepare.read(x, Fusion(), values.data_ptr(), scales.data_ptr())
        prepare.launch(torch.cuda.current_stream().cuda_stream)
    return values, scales


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize(("k", "rotation"), [(64, 64), (2688, 64), (3072, 256), (16640, 256)])
def test_activations_are_within_one_step(backend, k, rotation):
    x = normal(3, k)
    values, scales = prepared(backend, x, rotation)
    expected, expected_scales = eager.quantize_activations(x, rotation)
    assert (values.int() - expected.int()).abs().max() <= 1
    assert (values != expected).float().mean() < 0.05
    assert relative_error(scales, expected_scales) < 1e-3


@pytest.mark.parametrize("backend", OWN)
@pytest.mark.parametrize(("group_size", "bits"), [(16, 6), (32, 6), (48, 6), (64, 6), (16, 5), (64, 5)])
@pytest.mark.parametrize("dithered", [False, True])
def test_search(backend, group_size, bits, dithered):
    rotated = normal(5, 1344, dtype=torch.float32)
    scales = rotated.abs().amax(dim=1) / 127 * torch.tensor([[0.97], [1.1]], device=DEVICE)
    dither = torch.rand_like(rotated) if dithered else None
    searches = (BACKENDS[backend].operations["fit_groups"], eager.fit_groups)
    got, expected = (search(rotated, scales, group_size, False, None, bits).sums for search in searches)
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=0)
    got, expected = (search(rotated, scales[:1], group_size, True, dither, bits) for search in searches)
    assert (got.group_scales == expected.group_scales).float().mean() > 0.99
    levels = [
        eager.decode(Packed(codec.pack(f.codes), f.group_scales, scales[0], group_size, 64)) for f in (got, expected)
    ]
    assert (levels[0] == levels[1]).float().mean() > 0.99
