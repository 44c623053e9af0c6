"""The pack's table of rotations against ComfyUI's."""

import pytest
import torch
from support import DEVICE, needs_host

needs_host()

from comfy.ldm.flux import layers as host

from comfy_w6a8.nodes.patches import rope_table

SHAPES = [([16, 56, 56], 10000), ([44, 42, 42], 10000.0), ([32] * 4, 2000), ([32, 48, 48], 256.0)]


def embedders(widths=(16, 56, 56), theta=10000):
    ours, stock = (host.EmbedND(sum(widths), theta, list(widths)) for _ in range(2))
    rope_table.use_one_rope_table(ours)
    return ours, stock


def positions(axes=3):
    return torch.rand(2, 50, axes, device=DEVICE) * 4000 - 100


@pytest.mark.parametrize(("widths", "theta"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_the_table_is_comfyuis_in_fewer_operations(widths, theta, dtype):
    def operations(embedder):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
            embedder(ids)
        return sum(event.cpu_parent is None for event in profiler.events())

    (ours, stock), ids = embedders(widths, theta), positions(len(widths)).to(dtype)
    ours(ids + 1)
    torch.testing.assert_close(ours(ids), stock(ids), rtol=0, atol=1e-6)
    assert operations(ours) < operations(stock) / 3


def test_a_node_may_change_theta_or_the_function(monkeypatch):
    (ours, stock), ids = embedders(), positions()
    for ours.theta in (10000, 10000, 30000, 30000):
        stock.theta = ours.theta
        torch.testing.assert_close(ours(ids), stock(ids), rtol=0, atol=1e-6)
    monkeypatch.setattr(host, "rope", lambda ids, width, theta, rope=host.rope: rope(ids / 2, width, theta))
    assert torch.equal(ours(ids), stock(ids))


def test_a_host_with_other_tables_keeps_them(monkeypatch, warnings_said):
    monkeypatch.setattr(host, "rope", lambda ids, width, theta, rope=host.rope: rope(ids / 2, width, theta))
    monkeypatch.setattr(rope_table, "_ROPE", host.rope)
    (ours, stock), ids = embedders(), positions()
    for each in (ids * 0, ids, ids):  # at position 0 all tables agree
        assert torch.equal(ours(each), stock(each))
    assert "RoPE tables in another way" in warnings_said()[0]
