"""Fill the card, so that a model meets the free memory of a smaller one."""

import torch

_PIECE = 16 << 20
_ballast: list[torch.Tensor] = []


def leave_free(wanted: float) -> int:
    """Take or give back VRAM until `wanted` bytes are free, or up to 64 MiB less. Returns the bytes that it holds."""
    torch.cuda.empty_cache()
    while _ballast and torch.cuda.mem_get_info()[0] < wanted - 4 * _PIECE:  # cudaMallocAsync takes 32 MiB at a time
        _ballast.pop()
        torch.cuda.empty_cache()

    while (excess := int(torch.cuda.mem_get_info()[0] - wanted)) > 0:
        _ballast.append(torch.empty(max(excess // 2, _PIECE), dtype=torch.uint8, device="cuda"))
    return sum(piece.nbytes for piece in _ballast)


def release() -> None:
    _ballast.clear()
    torch.cuda.empty_cache()
