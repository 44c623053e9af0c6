"""What can be learned about the GPU kernels without a GPU."""

import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from comfy_w6a8.kernels.cuda import nvrtc, programs, structs
from comfy_w6a8.kernels.types import UnavailableError
from testbed import ROOT

pytestmark = pytest.mark.slow
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")

SHARED_KIB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # what one block may have


def python(*arguments, **environment):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@needs_triton
@pytest.mark.parametrize("arch", [80, 86, 89, 90, 120])
def test_triton_kernels_compile_and_fit(arch):
    shared = [int(line.split()[1]) for line in python("tests/kernels/compile_triton.py", str(arch)).splitlines()]
    assert len(shared) >= 6
    assert max(shared) <= SHARED_KIB[arch] * 1024


@needs_triton
def test_triton_kernels_in_the_interpreter():
    def run(chosen):
        hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
        return python("-m", "pytest", "-qx", "tests/kernels/test_backends.py", "-k", f"triton and {chosen}", **hidden)

    half = "(tiled or search and True)"  # the interpreter uses one core, so two halves run side by side
    with ThreadPoolExecutor(2) as runs:
        assert all(" passed" in output for output in runs.map(run, [half, f"not {half}"]))


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")
def test_the_compiler_notices_a_struct_that_python_lays_out_differently(monkeypatch):
    swapped = structs.header().replace("    int n;\n    int k;\n", "    int k;\n    int n;\n", 1)
    monkeypatch.setattr(structs, "header", lambda: swapped)
    with pytest.raises(UnavailableError, match="Python lays out Weight differently"):
        nvrtc.compile_source("search", [*programs.SETS["search6"][""].options(86, torch.float32), "-DCHECK_LAYOUT"])


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")
@pytest.mark.parametrize("program", {p.source: p for s in programs.SETS.values() for p in s.values()}.values())
def test_a_kernel_refuses_a_launch_that_it_was_not_written_for(program):
    faults = [program._replace(threads=program.threads + 32)]
    faults += [program._replace(shared=program.shared - 16)] if program.shared else []
    for fault in faults:
        with pytest.raises(UnavailableError, match="static assertion failed"):
            nvrtc.compile_source(fault.source, fault.options(90, torch.bfloat16))


# The other types too where the code differs by type and architecture: Turing's conversions, and Hopper.
TARGETS = [(arch, programs.DTYPES[0]) for arch in SHARED_KIB] + [
    pytest.param(arch, dtype, marks=pytest.mark.exhaustive) for arch in (75, 90) for dtype in programs.DTYPES[1:]
]


@pytest.mark.skipif(not torch.version.cuda, reason="this torch has no NVRTC")
@pytest.mark.parametrize(("arch", "dtype"), TARGETS, ids=str)
def test_cuda_sources_compile_and_fit(arch, dtype):
    def build(program):
        code, log = nvrtc.compile_source(
            program.source, [*program.options(arch, dtype), "--ptxas-options=-v", "-DCHECK_LAYOUT"]
        )
        assert code.startswith(b"\x7fELF")
        static = sum(map(int, re.findall(r"(\d+) bytes smem", log)))
        assert static + program.shared <= SHARED_KIB[arch] * 1024
        assert "Performance Loss" not in log, log  # ptxas's words when it serialises wgmma

    builds = [
        program
        for name in programs.sets_for(arch)
        for index, program in enumerate(programs.SETS[name].values())
        if dtype == programs.DTYPES[0] or index == 0 or "wgmma" in name  # the others differ only in sizes
    ]
    with ThreadPoolExecutor(os.cpu_count()) as compilers:
        assert list(compilers.map(build, builds))
