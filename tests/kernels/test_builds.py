"""Compiling in the background."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import needs_gpu

from comfy_w6a8.kernels.cuda import builds, nvrtc
from comfy_w6a8.kernels.types import UnavailableError
from testbed import ROOT

BF16 = torch.bfloat16


@pytest.fixture
def queue(monkeypatch):
    """One compiler thread, and no build so far."""
    with ThreadPoolExecutor(1) as compilers:
        monkeypatch.setattr(builds, "_compilers", compilers)
        monkeypatch.setattr(builds, "_builds", {})
        yield compilers


def test_a_program_is_compiled_once_whoever_asks(queue, monkeypatch):
    compiled = []
    monkeypatch.setattr(nvrtc, "cubin", lambda *build: time.sleep(0.05) or compiled.append(build) or b"code")
    with ThreadPoolExecutor(6) as callers:
        codes = callers.map(
            lambda name: builds.compile_ahead(name, 89, BF16)["plain"].code(), ["prepare", "decode"] * 3
        )
        assert set(codes) == {b"code"}
    queue.submit(int).result()
    assert len(compiled) == 2  # the plain build, which both sets have, and the one with norms


def test_a_caller_does_not_wait_for_the_queue(queue, monkeypatch):
    may_go_on = threading.Event()
    monkeypatch.setattr(nvrtc, "cubin", lambda source, options: source == "search" or may_go_on.wait(10))
    began = time.perf_counter()
    builds.compile_ahead("mma", 89, BF16)
    builds.compile_ahead("search", 89, BF16)[""].code()
    may_go_on.set()
    assert time.perf_counter() - began < 5


def test_a_failure_in_the_background_reaches_every_caller(queue, monkeypatch):
    attempts = []

    def cubin(*build):
        attempts.append(build)
        raise UnavailableError("NVRTC cannot compile gemm_mma.cu")

    monkeypatch.setattr(nvrtc, "cubin", cubin)
    monkeypatch.setattr(builds, "architecture", lambda device: 89)
    builds.compile_ahead("mma", 89, BF16)
    queue.submit(int).result()
    for _ in range(2):
        with pytest.raises(UnavailableError, match=r"gemm_mma\.cu"):
            builds.load.__wrapped__("mma", 0, BF16)
    assert len(attempts) == 1


@pytest.mark.slow
def test_exit_does_not_wait_for_the_queue():
    script = """
import time, torch, testbed
from comfy_w6a8.kernels.cuda import builds, nvrtc, programs
nvrtc.cubin = lambda source, options: print(source, flush=True) or time.sleep(2)
for name in programs.SETS:
    builds.compile_ahead(name, 90, torch.bfloat16)
time.sleep(0.2)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert 1 <= len(done.stdout.splitlines()) <= 6 and not done.stderr


@needs_gpu
@pytest.mark.slow
def test_the_kernels_run_on_the_allocator_that_comfyui_starts_with(tmp_path):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync", "COMFY_W6A8_CACHE": str(tmp_path)}
    chosen = "(cuda and (odd_shapes or slabs or share_an_input or long_activated)) or captured or new_thread or real_s"
    files = [
        "tests/kernels/test_backends.py",
        "tests/kernels/test_dispatch.py",
        "tests/nodes/patches/test_attention.py",
    ]
    arguments = ["-qx", "-m", "", "-k", chosen, *files]
    script = f"""
import sys, pytest, torch
status = pytest.main({arguments})
assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
sys.exit(status)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
