"""Know the input rows that a layer has seen before, by a 64-bit hash of each."""

from __future__ import annotations

import torch
from torch import Tensor

# Many times what a layer needs. Past these, only a run that repeats as a whole is known, and the file stays small.
REMEMBERED_ROWS = 4096


def row_hashes(rows: Tensor) -> Tensor:
    """An integer sum is exact, so a row has the same hash in any batch and on any device."""
    return rows.view(torch.int64).sum(dim=1)


def count_new(hashes: Tensor, seen: Tensor) -> tuple[int, Tensor]:
    """How many of one run's distinct `hashes` are not among `seen`, and what has been seen after that run."""
    of_run = hashes.sum(dim=0, keepdim=True) + len(hashes)
    new = hashes[~torch.isin(hashes, seen)]
    if not len(new) or torch.isin(of_run, seen):
        return 0, seen
    room = max(REMEMBERED_ROWS - len(seen), 0)
    return len(new), torch.cat([seen, new[:room], of_run])
