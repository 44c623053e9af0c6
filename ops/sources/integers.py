"""Checkpoints made for vLLM: compressed-tensors, Humming and AWQ.

The compressed-tensors library is not used: installing it would replace a torch older than 2.10.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import USE_ORIGINAL, W6A8Error
from ..formats.decoding import DENSE, FP8, Decoded, Grid, Tensors, scaled
from .decoding import Layer
from .floats import microscaled, plain_nvfp4

_METHOD = "compressed-tensors"
_AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # where a word holds each of its eight columns
_INTEGERS = (torch.int32, torch.int64)

Unpack = Callable[[Tensor, int, int], Tensor]  # words, bits, columns: the signed values of each row


def _unpack_stream(words: Tensor, bits: int, columns: int) -> Tensor:
    """Each row is a little-endian stream of bits, so a value of up to 8 lies within two bytes."""
    octets = torch.nn.functional.pad(words.flatten().view(torch.uint8).view(len(words), -1), (0, 1)).short()
    starts = torch.arange(columns) * bits
    pairs = octets[:, starts // 8] | octets[:, starts // 8 + 1] << 8
    return (pairs >> (starts % 8).short() & (1 << bits) - 1).float() - (1 << bits - 1)


def _unpack_padded(words: Tensor, bits: int, columns: int) -> Tensor:
    """The packing of compressed-tensors up to 0.17: values never cross a word."""
    codes = (words[:, :, None] >> torch.arange(32 // bits, dtype=torch.int32) * bits) & (1 << bits) - 1
    return codes.flatten(1)[:, :columns].float() - (1 << bits - 1)


def _weight_schemes(layer: Layer) -> list[dict[str, Any]]:
    config = layer.config(_METHOD)
    for group in (config.get("transform_config") or {}).get("config_groups", {}).values():
        if any(step["location"] not in ("weight_input", "weight_output") for step in group["apply"]):
            raise W6A8Error("its config transforms activations while it runs, which ComfyUI does not", USE_ORIGINAL)
    return [group["weights"] for group in config["config_groups"].values() if group.get("weights")]


def _is_float(scheme: dict[str, Any], bits: int) -> bool:
    return scheme.get("type") == "float" and int(scheme["num_bits"]) == bits


def _grids(schemes: list[dict[str, Any]]) -> list[Grid]:
    return [Grid(*map(int, scheme.get("block_structure") or (1, scheme.get("group_size") or 0))) for scheme in schemes]


def _packings(bits: int, count: int) -> dict[int, Unpack]:
    """How `count` values of this size may be packed, by the number of words."""
    stream, padded = -(-count * bits // 32), -(-count // (32 // bits))
    if stream == padded and 32 % bits:
        return {}  # too few values to tell the two apart
    return {padded: _unpack_padded, stream: _unpack_stream}


def _take_zeros(layer: Layer, part: str, bits: int, unpack: Unpack, n: int) -> Callable[[Tensors], Tensor]:
    """Claim zero points that are signed bytes, or are packed down their columns like the weight along its rows."""
    scales = layer.parts["weight_scale"].spec.shape[len(layer.bank) :]
    if layer.has(part, torch.int8):
        layer.take(part, (torch.int8,), scales)
        return lambda t: t[part]
    words = -(-n * bits // 32) if unpack is _unpack_stream else -(-n // (32 // bits))
    layer.take(part, (torch.int32,), (words, *scales[1:]))
    return lambda t: t["zeros"] if "zeros" in t else t.setdefault("zeros", unpack(t[part].T, bits, n).T)


def compressed_packed(layer: Layer) -> Decoded:
    schemes = _weight_schemes(layer)
    if layer.has("weight_global_scale"):
        return plain_nvfp4(layer, "weight_packed", "weight_global_scale", -1)
    if layer.has("weight_packed", torch.uint8) and any(_is_float(scheme, 4) for scheme in schemes):
        return microscaled(layer, "weight_packed")
    n, width = layer.take_matrix("weight_packed", torch.int32)
    if not layer.has("weight_shape", *_INTEGERS) or layer.parts["weight_shape"].spec.nbytes > 1 << 16:
        raise W6A8Error("its weight_shape is missing", "Download the model again")
    rows_said, k = layer.parts.pop("weight_shape").read().flatten().tolist()[-2:]
    # The width, not the version in the config, tells the packings apart, and the bits of a mixed model.
    sizes = {int(scheme["num_bits"]) for scheme in schemes if scheme.get("type", "int") == "int"}
    fits = [(bits, _packings(bits, k)[width]) for bits in sizes if 1 <= bits <= 8 and width in _packings(bits, k)]
    if len(fits) != 1 or rows_said != n:
        problem = f"its packing is unknown: {width} words a row for a {rows_said}x{k} weight of {sorted(sizes)} bits"
        raise W6A8Error(problem, "Check that config.json belongs to this model")
    ((bits, unpack),) = fits
    schemes = [scheme for scheme in schemes if int(scheme["num_bits"]) == bits]
    grid = layer.take_scales("weight_scale", n, k, _grids(schemes))
    asymmetric = layer.has("weight_zero_point") or not any(scheme.get("symmetric", True) for scheme in schemes)
    zeros = _take_zeros(layer, "weight_zero_point", bits, unpack, n) if asymmetric else None
    if layer.has("weight_g_idx"):
        layer.take("weight_g_idx", _INTEGERS, (k,))

    def rows(t: Tensors, span: slice) -> Tensor:
        def spread(values: Tensor) -> Tensor:
            values = grid.spread(values, span, n, k)
            groups = t.get("weight_g_idx")  # each column's group, where GPTQ ordered them by activation
            if groups is None or groups.min() < 0 or values.shape[1] == 1:
                return values
            if groups.max() * grid.columns >= k:
                raise layer.mismatch("weight_g_idx")
            return values[:, groups.long() * grid.columns]

        values = unpack(t["weight_packed"][span], bits, k)
        return (values - spread(zeros(t)) if zeros else values) * spread(t["weight_scale"])

    return Decoded(f"compressed-tensors INT{bits}", bits, (n, k), rows)


def scaled_bytes(layer: Layer) -> Decoded:
    """An FP8 or INT8 weight with scales and no marker. INT8 may be rotated, so a config must vouch for it."""
    if layer.has("weight", *FP8) and layer.scheme.method != _METHOD:
        return scaled(layer, "weight_scale", "FP8", FP8)
    schemes = _weight_schemes(layer)
    if not all(scheme.get("symmetric", True) for scheme in schemes):
        raise W6A8Error("its 8-bit weights are asymmetric, which this pack does not read", USE_ORIGINAL)
    layer.parts.pop("weight_shape", None)
    if layer.has("weight", *FP8) and layer.has("weight_scale", torch.uint8):
        return microscaled(layer, "weight")
    origin = f"compressed-tensors {'FP8' if layer.has('weight', *FP8) else 'INT8'}"
    return scaled(layer, "weight_scale", origin, (*FP8, torch.int8), _grids(schemes))


def _sylvester(size: int) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1, 1], [1, -1]], dtype=torch.float32), matrix)
    return matrix * size**-0.5


def humming(layer: Layer) -> Decoded:
    """Humming's bit stream is that of compressed-tensors."""
    config = layer.config("humming")
    overrides = (config.get("dynamic") or {}).items()
    config = config | next((new for old, new in overrides if re.match(old.removeprefix("+:"), layer.name)), {})

    def setting(*aliases: str) -> Any:
        return next((config[alias] for alias in aliases if config.get(alias)), 0)

    kind = setting("b_dtype", "weight_dtype", "dtype")
    if not (integer := re.fullmatch(r"u?int([1-8])", str(kind))):
        raise W6A8Error(f"its Humming type is {kind!r}, and this pack reads only int1 to int8", USE_ORIGINAL)
    bits, block = int(integer[1]), int(setting("hadamard_block_size")) or 1
    n, width = layer.take_matrix("weight", torch.int32)
    k = width * 32 // bits
    if width * 32 % bits or k % block or block & block - 1 or not 0 < block <= 4096:
        raise layer.mismatch("weight")
    group = Grid(
        int(setting("weight_scale_group_size_n", "group_size_n")) or 1,
        int(setting("weight_scale_group_size", "group_size")) or k,
    )
    grids = {"weight_scale": layer.take_scales("weight_scale", n, k, [group])}
    if layer.has("weight_scale_2") or setting("weight_scale_2_type", "scale_2_type") not in (0, "none"):
        grids["weight_scale_2"] = layer.take_scales("weight_scale_2", n, k)
    zeros = None
    if layer.has("zero_point", *DENSE):
        layer.take("zero_point", DENSE, layer.parts["weight_scale"].spec.shape[len(layer.bank) :])
        zeros = lambda t: t["zero_point"].float() - (1 << bits - 1)  # noqa: E731
    elif layer.has("zero_point") or setting("has_zero_point"):
        zeros = _take_zeros(layer, "zero_point", bits, _unpack_stream, n)

    def rows(t: Tensors, span: slice) -> Tensor:
        values = _unpack_stream(t["weight"][span], bits, k)
        if zeros:
            values -= grids["weight_scale"].spread(zeros(t), span, n, k)
        for part, grid in grids.items():
            values *= grid.spread(t[part], span, n, k)
        return values if block == 1 else (values.reshape(-1, block) @ _sylvester(block)).view(-1, k)

    return Decoded(f"Humming INT{bits}", bits, (n, k), rows)


def awq(layer: Layer) -> Decoded:
    config = layer.config("awq")
    bits, version = config.get("bits", config.get("w_bit", 4)), str(config.get("version", "gemm")).lower()
    if (bits, version) != (4, "gemm"):
        raise W6A8Error(f"it is {bits}-bit AWQ in the {version} layout, and only 4-bit gemm is read", USE_ORIGINAL)
    k, width = layer.take_matrix("qweight", torch.int32)
    size = int(config.get("group_size", config.get("q_group_size", 128)))
    size = size if size > 0 else k
    layer.take("scales", DENSE, (-1 if k % size else k // size, width * 8))
    layer.take("qzeros", (torch.int32,), (k // size, width))
    shifts = torch.tensor(_AWQ_SHIFTS, dtype=torch.int32)

    def rows(t: Tensors, span: slice) -> Tensor:
        words = slice(span.start // 8, span.stop // 8)
        codes, zeros = ((t[part][:, words, None] >> shifts & 15).flatten(1) for part in ("qweight", "qzeros"))
        steps = codes.reshape(len(zeros), size, -1) - zeros[:, None]
        return (steps * t["scales"][:, None, span].float()).view(k, -1).T

    return Decoded("AWQ INT4", 4, (width * 8, k), rows)
