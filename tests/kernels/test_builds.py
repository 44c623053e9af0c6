"""Compiling in the background."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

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
    builds.compile_ahead("search6", 89, BF16)[""].code()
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
