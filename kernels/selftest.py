"""Check a backend against eager on made-up operands, before its first use on a card."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import codec, eager, operands, unfused
from .backend import Kernel
from .types import (
    CODEBOOK_BITS,
    HALVING,
    NORMS,
    SEARCHED_BITS,
    Call,
    DispatchKey,
    Fusion,
    Heads,
    Layer,
    Packed,
    Rope,
    Run,
    WrongResultError,
)

# Kernels that rotate in 16 bits differ from eager by up to 1%. A wrong index or scale gives far more.
_TOLERANCE = 0.02
_ROWS = 400  # of the weight


def normal(key: DispatchKey, *shape: int, seed: int = 6) -> Tensor:
    # A generator of its own leaves the user's seed alone.
    generator = torch.Generator(key.device).manual_seed(seed)
    return torch.randn(shape, dtype=key.dtype, device=key.device, generator=generator)


def random_weight(key: DispatchKey, n: int, k: int, group_size: int = 16) -> Packed:
    """Every code, and group scales that make some values saturate."""
    generator = torch.Generator(key.device).manual_seed(8)
    floats = key._replace(dtype=torch.float32)
    codes = torch.randint(-128, 128, (n, k * key.bits // 8), dtype=torch.int8, device=key.device, generator=generator)
    row_scales = (normal(floats, n).abs() + 0.5) * 1e-5
    if key.bits == 8:
        return Packed.of_int8(codes, row_scales, key.rotation)
    top = 0x56 if key.bits == 5 else 0x4E  # the last scale that the search tries
    scales = torch.randint(0x38, top, (n, k // group_size), dtype=torch.uint8, device=key.device, generator=generator)
    if key.float_scales:
        scales = codec.scale_values(scales) * 0.97
    codebook = normal(floats, 1 << key.bits) * 15 if key.bits in CODEBOOK_BITS else None
    return Packed(codes, scales, row_scales, group_size, key.rotation, key.bits, codebook)


def _compare(got: Tensor, expected: Tensor, what: str) -> None:
    got, expected = got.float(), expected.float()
    error = float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= _TOLERANCE:
        raise WrongResultError(f"its {what} differs from the reference on this card (relative error {error:.3g})")


class Case(NamedTuple):
    title: str
    x: Tensor
    layers: list[Layer]
    fusion: Fusion
    expected: Tensor


def _operands(key: DispatchKey) -> Iterator[tuple[str, Tensor, list[Layer], Fusion]]:
    k = 6 * 256 if key.rotation == 256 else max(320, key.rotation)
    weight, bias, like = random_weight(key, _ROWS, k), normal(key, _ROWS) * 0.01, normal(key, 1)
    plain = operands.layer(like, weight, bias)
    for m in (1, 3, 20, 60, 300):
        x = normal(key, m, k)
        x[1:2] = x[1:2].sign() * 60_000  # overflows a rotation in FP16
        x[2:3] = 0
        yield "result", x, [plain], Fusion()
    yield "result on two layers", normal(key, 1, k), [plain, plain], Fusion("silu")
    if key.bits % 2:  # a build that decodes odd widths also decodes the layers that are joined to them
        six_bit = operands.layer(like, random_weight(key._replace(bits=6), _ROWS, k), bias)
        yield "result on layers of two widths", normal(key, 60, k), [plain, six_bit], Fusion()

    down, up = normal(key, 40, k, seed=3) * k**-0.5, normal(key, _ROWS, 40) * 0.004
    down_int8 = Packed.of_int8(*eager.quantize_activations(down, key.rotation), key.rotation)
    for tokens in (3, 150):
        x, residual = normal(key, 2, tokens, k) + 0.5, normal(key, 2, tokens, _ROWS, seed=1) * 0.02
        for quantized in (None, down_int8):
            yield "LoRA branch", x, [operands.layer(like, weight, bias, down, up, quantized), plain], Fusion()
        for gate in (None, normal(key, 2, 1, _ROWS), normal(key, 2, tokens, _ROWS)):
            yield "gated residual", x, [plain], Fusion(residual=residual, residual_scale=gate)
        for act in ("gelu_tanh", "gelu", *HALVING):
            yield act, normal(key, 2, tokens, k * (2 if act in HALVING else 1)), [plain], Fusion(act)
        yield "joined input", x[..., 48:], [plain], Fusion("gelu_tanh", prefix=normal(key, 2, tokens, 48))
        scale, shift = normal(key, 2, 1, k, seed=4), normal(key, 2, tokens, k, seed=5)
        yield "sigmoid gate", x, [plain], Fusion("sigmoid_gate", scale=shift)
        for act in NORMS:
            norm = Fusion(act, normal(key, k, seed=2), 1e-6, act_bias=normal(key, k), scale=scale, shift=shift)
            yield act, x, [plain], norm
        index = (torch.arange(2 * tokens, device=key.device) % 3 // 2).int()
        indexed = Fusion("rms_norm", None, 1e-6, residual, normal(key, 2, _ROWS), scale=scale, vector_index=index)
        yield "indexed modulation", x, [plain], indexed


def _widened(fields: tuple[Any, ...]) -> list[Any]:
    return [field.float() if isinstance(field, Tensor) and field.is_floating_point() else field for field in fields]


def linear_cases(key: DispatchKey) -> list[Case]:
    """Every fusion, with eager's result. That is taken in float32, as kernels do not round between the steps."""
    cases = []
    for title, x, layers, fusion in _operands(key):
        wide = x.float(), [Layer(*_widened(layer)) for layer in layers], Fusion(*_widened(fusion))
        cases.append(Case(title, x, layers, fusion, unfused.bind(eager.KERNEL, Call.of(*wide))(*wide)))
    return cases


def _check_case(run: Run, case: Case) -> None:
    """On copies, so that a kernel which writes in the wrong place does not spoil the case for the next one."""
    x, fusion = copy.deepcopy((case.x, case.fusion))
    _compare(run(x, case.layers, fusion), case.expected, case.title)
    for given, original in zip((x, *fusion), (case.x, *case.fusion), strict=True):
        if isinstance(given, Tensor) and isinstance(original, Tensor) and not torch.equal(given, original):
            raise WrongResultError(f"its {case.title} overwrites an input on this card")
    if fusion.residual is not None:
        run(x, case.layers, fusion._replace(in_place=True))
        _compare(fusion.residual, case.expected, f"{case.title} in place")


def check_linear(kernel: Kernel, cases: list[Case]) -> None:
    """In all that the kernel does itself."""
    for case in cases:
        call = Call.of(case.x, case.layers, case.fusion)
        is_mixed = len({layer.weight.bits for layer in call.layers}) > 1  # it would only compile the other width
        if kernel.suits(call) and call.fusions <= kernel.fuses and (kernel.joins or not is_mixed):
            _check_case(kernel.bind(call), case)


def _check_decode(decode: Callable[..., Tensor], key: DispatchKey) -> None:
    weight = random_weight(key, 40, 5 * key.rotation)
    if not torch.equal(decode(weight), eager.decode(weight)):
        raise WrongResultError("its decoder differs from the reference on this card")


def _check_fit_groups(fit_groups: Callable[..., Any], key: DispatchKey) -> None:
    rotated = normal(key, 8, 1280)
    scales = rotated.abs().amax(dim=1)[None] / 127
    bits = key.bits if key.bits in SEARCHED_BITS else 6
    got, expected = (function(rotated, scales, 16, True, None, bits) for function in (fit_groups, eager.fit_groups))
    _compare(got.sums[..., 0], expected.sums[..., 0], "search")
    assert got.codes is not None and expected.codes is not None
    _compare(got.codes, expected.codes, "search")


def _check_head_norm(head_norm: Callable[..., Tensor], key: DispatchKey) -> None:
    heads = (normal(key, 2, 9, 3, 128) + 0.5).transpose(1, 2)
    for settings in ((normal(key, 128), 1e-6, False), (None, 1e-6, True)):
        _compare(head_norm(heads, *settings), eager.head_norm(heads, *settings), "norm")


def _check_qk_rope(qk_rope: Callable[..., None], key: DispatchKey) -> None:
    sources = normal(key, 2, 9, 3 * 1280).chunk(3, dim=2)
    shared, own = normal(key._replace(dtype=torch.float32), 1, 9, 1, 64, 2, 2), normal(key, 2, 9, 10, 48, 2, 2)
    for span, rope in ((128, Rope(shared)), (1280, Rope(own, split=True))):
        results = []
        for function in (qk_rope, eager.qk_rope):
            results.append(normal(key, 3, 2, 9, 1280))
            weights = normal(key, span, seed=1), normal(key, span, seed=2), None
            q, k, v = map(Heads, sources, results[-1], weights, [1e-6] * 3)
            function(q, k, v, 128, rope)
        _compare(results[0], results[1], "QK norm and RoPE")


def _check_norm_residual(norm_residual: Callable[..., Tensor], key: DispatchKey) -> None:
    weight, functions = normal(key, 1280), (norm_residual, eager.norm_residual)
    for residual, gate in ((None, None), (normal(key, 2, 9, 1280, seed=1), normal(key, 2, 1, 1280, seed=2))):
        got, expected = (function(normal(key, 2, 9, 1280), weight, 1e-6, residual, gate) for function in functions)
        _compare(got, expected, "norm")


def _check_gated_residual(gated_residual: Callable[..., Tensor], key: DispatchKey) -> None:
    index = (torch.arange(18, device=key.device) % 3 // 2).int()
    for in_place, vector_index in ((False, None), (True, index)):
        x, residual, gate = normal(key, 2, 9, 1280), normal(key, 2, 9, 1280, seed=1), normal(key, 2, 1, 1280, seed=2)
        fusion = Fusion(residual=residual, residual_scale=gate, vector_index=vector_index)
        expected = unfused.add_residual(x, fusion)
        got = gated_residual(x, fusion._replace(in_place=in_place))
        _compare(residual if in_place else got, expected, "gated residual")


def _check_kronecker_mix(mix: Callable[..., Tensor], key: DispatchKey) -> None:
    outer, columns = normal(key, 6, 8, seed=1), 1096
    k = 8 * columns
    x, scale, shift = normal(key, 2, 3, 2 * k) + 0.5, normal(key, 2, 1, k, seed=4), normal(key, 2, 3, k, seed=5)
    fusions = [Fusion(act) for act in (None, "gelu", "silu", *HALVING)]
    fusions.append(Fusion("gelu_tanh", prefix=normal(key, 2, 3, 48, seed=3)))
    fusions.append(Fusion("sigmoid_gate", scale=shift))
    for act in NORMS:
        fusions.append(Fusion(act, normal(key, k, seed=2), 1e-6, act_bias=normal(key, k), scale=scale, shift=shift))
    for fusion in fusions:
        rows = x if fusion.act in HALVING else x[..., : k if fusion.prefix is None else k - 48]
        expected = eager.kronecker_mix(rows.float(), Fusion(*_widened(fusion)), outer.float(), columns)
        _compare(mix(rows, fusion, outer, columns), expected, "Kronecker product")


OPERATIONS: dict[str, Callable[[Callable[..., Any], DispatchKey], None]] = {
    "decode": _check_decode,
    "fit_groups": _check_fit_groups,
    "head_norm": _check_head_norm,
    "qk_rope": _check_qk_rope,
    "norm_residual": _check_norm_residual,
    "gated_residual": _check_gated_residual,
    "kronecker_mix": _check_kronecker_mix,
}
