"""The grids of the CUDA kernels cover their work, each part once."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_w6a8.kernels.cuda import tiles
from comfy_w6a8.kernels.cuda.arguments import MAX_JOINED
from comfy_w6a8.kernels.cuda.linear import slabs
from comfy_w6a8.kernels.cuda.programs import GEMV, PREPARE
from comfy_w6a8.kernels.types import SCRATCH_BYTES, LayerSpec, WeightSpec


@given(st.integers(0, 200_000), st.lists(st.integers(1, 60_000), max_size=3), st.integers(1, 512))
def test_prepare_gives_each_job_its_blocks(m, sizes, width):
    team_warps, teams, row_blocks, weight_blocks = tiles.prepare(m, 64 * width, sizes)
    assert 1 <= team_warps * teams <= PREPARE["MAX_WARPS"] and row_blocks * teams >= m
    for n, count in zip(sizes, weight_blocks, strict=True):
        assert count * team_warps * teams * 32 * PREPARE["UNITS"] >= n * 4 * width
    blocks = row_blocks + sum(weight_blocks)
    before = (torch.arange(blocks + 1) * tiles.row_share(blocks, row_blocks) >> 31).clamp(max=row_blocks)
    assert before[-1] == row_blocks and set(before.diff().tolist()) <= {0, 1}


@given(st.lists(st.integers(1, 300_000), min_size=1, max_size=2), st.integers(14, 188))
def test_gemv_blocks_fill_whole_waves(sizes, processors):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_processors", lambda device: processors)
        rows = tiles.gemv_rows(sizes, 0)
    blocks, waves = sum(-(-n // rows) for n in sizes), -(-sum(sizes) // ((processors - 1) * GEMV["MAX_ROWS"]))
    assert 0 < rows <= GEMV["MAX_ROWS"] and blocks <= waves * processors


def layer_specs(shapes, k):
    return [LayerSpec(WeightSpec(n, k, bits, 16, 256, False), rank, False) for n, bits, rank in shapes]


SHAPES = st.tuples(st.integers(1, 60_000), st.sampled_from([4, 6, 8]), st.sampled_from([0, 0, 32]))


@given(st.lists(SHAPES, min_size=1, max_size=6), st.integers(1, 64))
def test_slabs_take_every_row_once_and_fit_the_scratch(shapes, width):
    layers, done = layer_specs(shapes, 256 * width), [0] * len(shapes)
    for slab in slabs(layers, in_registers=False):
        for index, first_row, spec in slab:
            assert first_row == done[index] and not any(done[index + 1 :])
            assert len(slab) == 1 or (spec.bits != 8 and not layers[index].rank)
            done[index] += spec.n
        assert len(slab) <= MAX_JOINED
        assert sum(spec.n * spec.k for _, _, spec in slab if spec.bits != 8) <= SCRATCH_BYTES
    assert done == [n for n, _, _ in shapes]


def test_q_k_and_v_share_one_gemm_unless_it_decodes_in_registers():
    layers = layer_specs([(5120, 6, 0), (5120, 4, 0), (5120, 6, 0)], 5120)
    assert [len(slabs(layers, in_registers)) for in_registers in (False, True)] == [1, 3]
