"""The grids of the CUDA kernels cover their work, each part once."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_w6a8.kernels.cuda import tiles
from comfy_w6a8.kernels.cuda.programs import GEMV, PREPARE


@given(st.integers(0, 200_000), st.integers(0, 60_000), st.integers(1, 512))
def test_prepare_gives_each_job_its_blocks(m, n, width):
    blocks, row_blocks, team = tiles.prepare(m, n, 64 * width)
    assert 1 << team <= PREPARE["WARPS"] and row_blocks * PREPARE["WARPS"] >> team >= m
    assert (blocks - row_blocks) * PREPARE["WARPS"] * 32 * PREPARE["UNITS"] >= n * 4 * width
    before = (torch.arange(blocks + 1) * tiles.row_share(blocks, row_blocks) >> 31).clamp(max=row_blocks)
    assert before[-1] == row_blocks and set(before.diff().tolist()) <= {0, 1}


@given(st.lists(st.integers(1, 300_000), min_size=1, max_size=2), st.integers(14, 188))
def test_gemv_blocks_fill_whole_waves(sizes, processors):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_processors", lambda device: processors)
        rows = tiles.gemv_rows(sizes, 0)
    blocks, waves = sum(-(-n // rows) for n in sizes), -(-sum(sizes) // ((processors - 1) * GEMV["MAX_ROWS"]))
    assert 0 < rows <= GEMV["MAX_ROWS"] and blocks <= waves * processors
