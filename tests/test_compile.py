"""What can be learned about the GPU kernels without a GPU."""

import importlib.util
import os
import subprocess
import sys

import pytest

from benchmarks import ROOT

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
    shared = [int(line.split()[1]) for line in python("tests/compile_triton.py", str(arch)).splitlines()]
    assert len(shared) >= 6
    assert max(shared) <= SHARED_KIB[arch] * 1024


@needs_triton
def test_triton_kernels_in_the_interpreter():
    hidden = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    assert " passed" in python("-m", "pytest", "-qx", "tests/test_backends.py", "-k", "triton", **hidden)
