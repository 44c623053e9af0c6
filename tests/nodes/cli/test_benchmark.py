"""`--benchmark`, which needs no ComfyUI."""

import operator
import subprocess
import sys
from collections import Counter

import pytest
import torch
from support import DEVICE, has_free_vram, needs_gpu

from comfy_w6a8.kernels import dispatch, eager
from comfy_w6a8.kernels.backend import Backend, Kernel
from comfy_w6a8.kernels.types import DispatchKey
from comfy_w6a8.nodes.cli import benchmark, benchmark_work
from comfy_w6a8.nodes.cli.benchmark_work import Block
from testbed import ROOT
from testbed.metrics import relative_error

CPU = torch.device("cpu")


def times(lines):
    """The rows of the last table, each by the titles of the columns."""
    start = next(i for i, line in enumerate(lines) if line.startswith("| Work "))
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[start:] if line[:1] == "|")
    return [dict(zip(titles, row, strict=True)) for row in rows]


def test_a_cpu_gets_times_and_the_reason_for_each_that_is_missing(unforced):
    steps = []
    lines = list(benchmark.lines(CPU, lambda done, total: steps.append((done, total))))
    rows = times(lines)
    assert len(rows) == 3 and "block" in rows[-1]["Work"]
    for row in rows:
        assert float(row["Speed-up"][:-1]) == pytest.approx(float(row["BF16"]) / float(row["Pack W6A8"]), 0.02, 0.01)
        assert 0.3 < float(row["Difference"][:-1]) < 3
        assert (row["FP8"], row["Kitchen W6A8"], row["Kitchen INT8"], row["Kernel"]) == ("-", "-", "-", "eager")
    assert "- No time for FP8: this device does not multiply FP8" in lines
    assert "- No time for Kitchen INT8: it needs an NVIDIA or AMD GPU" in lines
    assert steps == [(done, 8) for done in range(8)]


def test_a_wrong_kernel_is_named(monkeypatch):
    def halved(function):
        return lambda *arguments: function(*arguments) / 2

    kernels = {"cuda/right": eager.KERNEL, "cuda/wrong": Kernel(lambda call: halved(eager.linear))}
    operations = {"head_norm": halved(eager.head_norm), "qk_rope": eager.qk_rope}
    backends = {"cuda": Backend(lambda key: "", lambda key: kernels, operations)}
    monkeypatch.setattr(dispatch, "survey", lambda key: (backends, {}))
    lines = benchmark.lines(CPU)
    layers = next(line for line in lines if line.startswith("| W6A8 layers"))
    assert "passed: cuda/right; **cuda/wrong failed**: its result differs" in layers
    others = next(line for line in lines if line.startswith("| Other kernels"))
    assert "passed: cuda qk_rope; **cuda head_norm failed**" in others


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA"), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")])
@pytest.mark.parametrize("where", ["Block.random", "packed_weight", "_median_times"])
def test_a_row_that_does_not_fit_is_named_and_the_others_go_on(where, error, monkeypatch, unforced):
    real = operator.attrgetter(where)(benchmark)
    errors = [error]

    def fails_once(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    monkeypatch.setattr(f"{benchmark.__name__}.{where}", fails_once)
    lines = list(benchmark.lines(CPU))
    assert [row["Work"] for row in times(lines)] == ["Small modulation", "One small block, with attention"]
    assert lines[-1].startswith("- **Memory ran out, so these are missing: Small layer. Close")


def test_a_check_that_runs_out_of_memory_blames_no_kernel(monkeypatch, unforced):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError

    kernel, operations = Kernel(lambda call: out_of_memory), {"head_norm": out_of_memory}
    backends = {"cuda": Backend(lambda key: "", lambda key: {"cuda/large": kernel}, operations)}
    monkeypatch.setattr(dispatch, "survey", lambda key: (backends, {}))
    monkeypatch.setattr(benchmark, "_CPU_SHAPES", ())
    lines = list(benchmark.lines(CPU))
    assert not [line for line in lines if "failed" in line]
    assert "missing: W6A8 layers; " in lines[-1] and "Other kernels" in lines[-1]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_fused_block_does_the_work_of_the_plain_one(dtype):
    key = DispatchKey(DEVICE, dtype)
    block = Block.random(key, 48, 256)
    before = block.x.clone()
    weights = [benchmark_work.packed_weight(key, n, k) for n, k in Block.layer_shapes(256)]
    expected = block.plain([benchmark_work.dense_linear(key, weight) for weight in weights]) - before
    assert 0.05 < expected.float().std() < 1
    assert relative_error(block.fused(weights, Counter()) - before, expected) < 0.03
    assert torch.equal(block.x, before)  # or each timed call would get another input


def test_the_fp8_layer_is_the_same_layer(monkeypatch):
    if DEVICE.type == "cuda" and not benchmark_work.has_native_fp8(DEVICE):
        pytest.skip("this card does not multiply FP8")
    if DEVICE.type == "cpu" and torch.__version__ < "2.8":
        pytest.skip("this torch does not multiply FP8 on a CPU")
    monkeypatch.setattr(benchmark_work, "has_native_fp8", lambda device: True)
    key = DispatchKey(DEVICE, torch.bfloat16)
    weight, x = benchmark_work.packed_weight(key, 64, 256), Block.random(key, 16, 256).x
    got, expected = (make(key, weight)(x) for make in (benchmark_work.fp8_linear, benchmark_work.dense_linear))
    assert 0.02 < relative_error(got, expected) < 0.06


@pytest.mark.slow
def test_it_imports_nothing_of_comfyui():
    script = "import sys, testbed, comfy_w6a8.nodes.cli.benchmark; sys.exit('comfy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


@needs_gpu
@pytest.mark.slow
def test_a_card_passes_within_the_memory_that_is_asked_for():
    torch.cuda.reset_peak_memory_stats()
    before, has_room = torch.cuda.memory_allocated(), has_free_vram(benchmark.NEEDED_BYTES / 1e9)
    lines = list(benchmark.lines(DEVICE))
    if has_room:
        assert len(times(lines)) == 7 and "Memory ran out" not in lines[-1]
    else:
        assert "Flux modulation" in [row["Work"] for row in times(lines)]
    assert not [line for line in lines if "failed" in line]
    assert all(float(row["Difference"][:-1]) < 3 and row["Kernel"] != "eager" for row in times(lines))
    assert torch.cuda.max_memory_allocated() - before < benchmark.NEEDED_BYTES
