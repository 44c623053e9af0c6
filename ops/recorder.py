"""Sum up the inputs of a network's layers while it runs."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from . import hessian

# Of a longer input, a fresh random sample of this many rows is taken at each call. The cost of
# recording then does not grow with the picture.
ROWS_A_CALL = 512
# A few tokens are hundreds of times longer than the rest, and would hide what the layer does to those.
_LONGEST = 4.0  # times the median of a call


def sum_bytes(columns: int) -> int:
    return columns * (hessian.block_width(columns) or 0) * 4


class Recorder:
    """One run's sums of x xᵀ, for the layers of the given widths. They are held on `device`."""

    def __init__(self, columns: Mapping[str, int], device: torch.device) -> None:
        widths = {layer: (k, width) for layer, k in columns.items() if (width := hessian.block_width(k))}
        self.sums = {
            layer: torch.zeros(k // width, width, width, dtype=torch.float32, device=device)
            for layer, (k, width) in widths.items()
        }
        self.rows: Counter[str] = Counter()  # how many went into each sum
        self._calls: Counter[str] = Counter()
        self._marks: dict[str, list[Tensor]] = {}  # a number for each row of the short inputs
        self._samples: dict[tuple[int, int, torch.device], Tensor] = {}
        self._generator = torch.Generator().manual_seed(6)  # its own, so that the user's seed is left alone

    def _sample(self, layer: str, rows: Tensor) -> Tensor:
        if (count := rows.shape[0]) <= ROWS_A_CALL:
            return rows
        key = (count, self._calls[layer], rows.device)  # layers share the sample of a step
        if key not in self._samples:
            drawn = torch.randperm(count, generator=self._generator)[:ROWS_A_CALL].clone()
            self._samples[key] = drawn.to(rows.device, non_blocking=rows.is_cuda)
        return rows.index_select(0, self._samples[key])

    def add(self, layer: str, x: Tensor) -> None:
        """This runs before every layer at every step, so it launches as few kernels as it can."""
        total = self.sums[layer]
        rows = self._sample(layer, x.detach().reshape(-1, x.shape[-1]))
        count, columns = rows.shape
        if not count:  # an expert that no token chose
            return
        if x.numel() == count * columns:
            half = rows[:, : columns // 2]  # a whole normed row sums to 0
            self._marks.setdefault(layer, []).append(half.sum(dim=1, dtype=torch.float32))
        gain = 1.0
        if count > 2:
            wide = torch.promote_types(rows.dtype, torch.float32)
            lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True, dtype=wide)
            rows = rows / (lengths / lengths.median()).nan_to_num_(_LONGEST, _LONGEST).clamp_(min=_LONGEST)
            gain = _LONGEST**2
        blocks = hessian.as_blocks(rows.float(), total.shape[1])
        with torch.autocast(x.device.type, enabled=False):
            if total.device == x.device:
                total.baddbmm_(blocks.mT, blocks, alpha=gain)
            else:
                total.add_(torch.bmm(blocks.mT, blocks).to(total.device), alpha=gain)
        self.rows[layer] += count
        self._calls[layer] += 1

    def _discount_repeats(self) -> None:
        """Cross-attention sees the same text at every step, which would pass for many times the data."""
        for layer, marks in self._marks.items():
            every = torch.cat([mark.to(marks[0].device) for mark in marks])
            different = self.rows[layer] - len(every) + len(every.unique())
            self.sums[layer] *= different / self.rows[layer]
            self.rows[layer] = different
        self._marks.clear()

    def _hear(self, layer: str, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        if arguments:
            self.add(layer, arguments[0])

    @contextlib.contextmanager
    def listening(self, modules: Mapping[str, nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as hooks:
            for layer in self.sums:
                hook = torch.compiler.disable(partial(self._hear, layer))
                hooks.enter_context(modules[layer].register_forward_pre_hook(hook))
            yield
        self._discount_repeats()
