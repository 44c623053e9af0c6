"""Benchmark (W6A8)."""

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


def test_it_shows_what_it_outputs_and_leaves_the_seed_alone():
    seed = torch.get_rng_state()
    result = W6A8Benchmark.execute()
    assert result.ui == {"text": [result.args[0]]}
    assert "| Small layer | 64 | 512 to 512 |" in result.args[0]
    assert torch.equal(torch.get_rng_state(), seed)


def test_it_is_never_taken_from_the_cache():
    assert to_hashable([W6A8Benchmark.fingerprint_inputs()]) != to_hashable([W6A8Benchmark.fingerprint_inputs()])


def test_cancel_stops_it():
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        W6A8Benchmark.execute()
