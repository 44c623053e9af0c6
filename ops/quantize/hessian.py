"""What a layer's inputs say about which weight errors matter: the blocks on the diagonal of the mean of x xᵀ."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels import codec, gptq
from ..errors import W6A8Error

MIN_ROWS = 256  # with fewer input rows than a block has columns, most directions were never seen
# Chosen on held-out text and images. The first keeps a chance correlation from being trusted, the
# second a channel that was quiet during calibration from being given up.
_SHRINK, _DAMP = 0.1, 0.01


def block_width(columns: int) -> int | None:
    return next((width for width in (256, 192, 128, 64) if columns and columns % width == 0), None)


def as_blocks(rows: Tensor, width: int) -> Tensor:
    """[M, K] as [K/width, M, width]."""
    return rows.unflatten(1, (-1, width)).transpose(0, 1)


def rotated(hessian: Tensor, rotation: int) -> Tensor:
    return codec.rotate(codec.rotate(hessian, rotation).mT, rotation)


def normalised(hessian: Tensor) -> Tensor:
    return hessian / hessian.diagonal(dim1=1, dim2=2).mean().clamp(min=1e-30)


def add_white_noise(hessian: Tensor, share: float) -> None:
    """In place, as if the inputs had held noise with this share of each block's energy."""
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    diagonal.add_(diagonal.mean(dim=1, keepdim=True), alpha=share)


def damped(hessian: Tensor) -> Tensor:
    """A positive definite copy, scaled to about a unit diagonal."""
    result = normalised(hessian)
    diagonal = result.diagonal(dim1=1, dim2=2)
    diagonal.mul_(1 + _SHRINK).add_(_DAMP * diagonal.mean(dim=1, keepdim=True) + 1e-6)
    return result


def gptq_feedback(hessian: Tensor, rotation: int) -> gptq.Feedback:
    """How GPTQ hands on errors among the rotated columns."""
    try:
        return gptq.feedback(rotated(damped(hessian), rotation))
    except torch.linalg.LinAlgError:
        raise W6A8Error("its calibration statistics are damaged", "Record them again under a new name") from None


def energy(rows: Tensor, hessian: Tensor) -> Tensor:
    """The mean squared output of float32 [N, K], leaving out what lies between two blocks."""
    blocks = as_blocks(rows, hessian.shape[1])
    return torch.bmm(blocks, hessian).mul_(blocks).sum().clamp_(min=0)


def identity(columns: int, device: torch.device) -> Tensor:
    """Inputs about which nothing is known."""
    return torch.eye(64, dtype=torch.float32, device=device).repeat(columns // 64, 1, 1)
