"""A dense weight to the tensors of a stored layer: one function for each format that the pack writes."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels import codec, gptq
from ..formats import INT8, MARKER, W4A8, W6A8, Format, marker_tensor
from ..tensor.layout import Int8Layout, W4A8Layout, stored_tensors
from . import hessian, quantizer

# The levels that suit groups of 16 Gaussian values over their peak, as in comfy-kitchen's W4A8. Files carry them.
_UPPER_LEVELS = (0.052, 0.156, 0.264, 0.378, 0.502, 0.639, 0.795, 0.981)
CODEBOOK = tuple(sorted(sign * level for level in _UPPER_LEVELS for sign in (-1, 1)))


class Task(NamedTuple):
    layer: str
    format: Format
    effort: str
    device: torch.device
    stochastic: bool
    tick: Callable[[int], None]  # hears how many weights each finished piece had, and may raise to cancel
    hessian: Tensor | None = None  # of the layer's inputs, on `device`


class Encoded(NamedTuple):
    tensors: dict[str, Tensor]  # by their names within the layer
    error: float  # relative L2: of the output where the task has a Hessian, else of the weight


def _w6a8(weight: Tensor, task: Task) -> Encoded:
    seed = zlib.crc32(task.layer.encode()) if task.stochastic else None
    packed, error = quantizer.quantize(
        weight, task.format.group_size, task.effort,
        rotation=task.format.rotation, device=task.device, seed=seed, tick=task.tick,
    )  # fmt: skip
    return Encoded({f"weight{suffix}": tensor for suffix, tensor in stored_tensors(packed).items()}, float(error))


def _int8(weight: Tensor, task: Task) -> Encoded:
    n, k = weight.shape
    values, scales = weight.new_empty(n, k, dtype=torch.int8), weight.new_empty(n, 1, dtype=torch.float32)
    norms = weight.new_empty(2, n, dtype=torch.float32)

    def fit(span: slice) -> None:
        rows = codec.rotate(weight[span].detach().to(task.device), task.format.rotation)
        steps = quantizer.row_scales(rows)[:, None]
        exact = rows / steps
        rounded = exact.round()
        values[span], scales[span] = rounded.to(torch.int8), steps
        norms[0, span], norms[1, span] = (rounded - exact).norm(dim=1), exact.norm(dim=1)

    for span in quantizer.in_pieces(fit, n, (1 << 22) // k):
        task.tick((span.stop - span.start) * k)
    return Encoded({"weight": values, "weight_scale": scales}, float(quantizer.relative_error(norms, scales[:, 0])))


class _Packing(NamedTuple):
    grid: Callable[[torch.device], gptq.Grid]
    pack: Callable[[Tensor], Tensor]  # uint8 codes to the stored weight


_PACKINGS = {
    W6A8: _Packing(gptq.six_bit_grid, codec.pack),
    W4A8: _Packing(
        partial(gptq.codebook_grid, CODEBOOK), lambda codes: (codes[:, 0::2] | codes[:, 1::2] << 4).view(torch.int8)
    ),
    INT8: _Packing(gptq.eight_bit_grid, lambda codes: (codes ^ 128).view(torch.int8)),
}


def _with_feedback(weight: Tensor, task: Task) -> Encoded:
    """GPTQ, for any of the formats. Without a Hessian, it is a plain search for each group's scale."""
    (n, k), chosen, packing = weight.shape, task.format, _PACKINGS[task.format.name]
    inputs = hessian.identity(k, task.device) if task.hessian is None else task.hessian
    rotation = min(chosen.rotation, inputs.shape[1])  # the identity has narrower blocks, and no rotation changes it
    feedback = hessian.gptq_feedback(inputs, rotation)
    inputs = hessian.rotated(hessian.normalised(inputs), rotation)
    grid, pieces = packing.grid(task.device), []

    def fit(span: slice) -> None:
        rows = codec.rotate(weight[span].detach().to(task.device), chosen.rotation)
        scales = quantizer.row_scales(rows)[:, None]
        exact, unit = rows / scales, scales.max()
        codes, group_scales, levels = gptq.round_rows(exact, feedback, grid, chosen.group_size or 16)
        # In units of the largest step, since the squares of tiny weights would vanish.
        energies = torch.stack([hessian.energy(part * (scales / unit), inputs) for part in (exact - levels, exact)])
        energies = energies.cpu().double()[None] * float(unit) ** 2
        pieces.append([*(part.to(weight.device) for part in (packing.pack(codes), group_scales, scales)), energies])

    # Each piece costs the same launches, so on a GPU it is as large as 1 GiB of VRAM allows.
    for span in quantizer.in_pieces(fit, n, (1 << (20 if task.device.type == "cpu" else 25)) // k):
        task.tick((span.stop - span.start) * k)
    packed, group_scales, scales, energies = (torch.cat(parts) for parts in zip(*pieces, strict=True))
    tensors = {"weight": packed, "weight_scale": scales}
    if chosen.group_size:
        tensors = {"weight": packed, "weight_s_rel": group_scales.cpu().view(torch.float8_e4m3fn)}
        tensors["weight_s_channel"] = scales[:, 0]
    if chosen.name == W4A8:
        tensors["weight_codebook"] = torch.tensor(CODEBOOK, dtype=torch.float32)
    missed, whole = energies.sum(dim=0).tolist()
    return Encoded(tensors, (missed / whole) ** 0.5 if whole else 0.0)


def _stochastic(weight: Tensor, task: Task) -> Encoded:
    """INT8 or W4A8 again after a small change, which rounding to the nearest level would undo."""
    dense, chosen = weight.to(task.device, torch.float32), task.format
    layout: Any = Int8Layout
    options: dict[str, Any] = {"per_channel": True, "convrot": True}
    if chosen.name == W4A8:
        codebook = torch.tensor(CODEBOOK, dtype=torch.float32, device=task.device)
        layout, options = W4A8Layout, {"group_size": chosen.group_size, "codebook": True, "codebook_tensor": codebook}
    seed = zlib.crc32(task.layer.encode()) or 1
    codes, params = layout.quantize(dense, convrot_groupsize=chosen.rotation, stochastic_rounding=seed, **options)
    quantizer.row_scales(dense)  # refuses NaN
    unit = dense.abs().max().clamp(min=1e-36)
    error = ((layout.dequantize(codes, params) - dense) / unit).norm() / (dense / unit).norm().clamp(min=1e-30)
    task.tick(weight.numel())
    tensors = layout.state_dict_tensors(codes, params)
    return Encoded({f"weight{suffix}": tensor for suffix, tensor in tensors.items()}, float(error))


_WITHOUT_DATA: dict[str, Callable[[Tensor, Task], Encoded]] = {W6A8: _w6a8, W4A8: _with_feedback, INT8: _int8}


def encode(weight: Tensor, task: Task) -> Encoded:
    encoder = _WITHOUT_DATA[task.format.name] if task.hessian is None else _with_feedback
    if task.stochastic and task.format.name != W6A8:
        encoder = _stochastic
    tensors, error = encoder(weight.flatten(0, -2), task)  # rows are independent, so a bank is one tall weight
    tensors[MARKER] = marker_tensor(task.format.marker(*weight.shape[:-2]))
    specs = task.format.specs(*weight.shape)
    return Encoded({part: tensor.reshape(specs[part].shape) for part, tensor in tensors.items()}, error)
