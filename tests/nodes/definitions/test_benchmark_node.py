"""Benchmark (W6A8)."""

import json

import pytest
from support import needs_host

needs_host()

import comfy.model_management
import torch
from comfy_execution.caching import to_hashable

from comfy_w6a8.nodes.definitions.benchmark import W6A8Benchmark


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    """A card takes a minute. tests/nodes/cli runs that."""
    monkeypatch.setattr(comfy.model_management, "cpu_state", comfy.model_management.CPUState.CPU)


def test_it_shows_what_it_outputs_and_leaves_the_seed_alone(unforced):
    seed = torch.get_rng_state()
    result = W6A8Benchmark.execute()
    (report,) = json.loads(json.dumps(result.ui["w6a8"], allow_nan=False))
    assert (report["kind"], report["markdown"], report["warnings"]) == ("benchmark", result.args[0], [])
    assert report["checks"][0] == {"title": "W6A8 layers", "passed": [], "failed": {}}

    row = report["rows"][0]
    times = row["milliseconds"]
    assert (row["title"], row["tokens"], row["k"], row["n"], row["kernels"]) == ("Small layer", 64, 512, 512, ["eager"])
    assert row["speed_up"] == times[report["dense"]] / times["Pack W6A8"] and 0.003 < row["difference"] < 0.03
    assert sorted([*times, *report["missing"]]) == sorted(report["formats"])
    assert "| Small layer | 64 | 512 to 512 |" in result.args[0]
    assert torch.equal(torch.get_rng_state(), seed)


def test_it_is_never_taken_from_the_cache():
    assert to_hashable([W6A8Benchmark.fingerprint_inputs()]) != to_hashable([W6A8Benchmark.fingerprint_inputs()])


def test_cancel_stops_it():
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        W6A8Benchmark.execute()
