"""Choosing a kernel, and what happens when one is absent, wrong or broken."""

import sys
import threading
import types

import pytest
import torch
from support import DEVICE, needs_gpu, relative_error

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import cache, dispatch, eager, selftest
from comfy_w6a8.kernels.types import DispatchKey, UnavailableError

KIND = DispatchKey(DEVICE, torch.bfloat16)
REFERENCE = eager.linear_kernels(KIND)["eager"]


def forget_choices():
    dispatch.route.cache_clear()
    dispatch._routes.clear()


@pytest.fixture(autouse=True)
def _fresh_choices():
    forget_choices()
    yield
    forget_choices()


@pytest.fixture
def backends(monkeypatch, tmp_path):
    """Replaces the table with `name=kernel` pairs, and eager last. None is a backend that does not import."""
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path / "cache"))

    def install(**table):
        for name, kernel in table.items():
            module = types.SimpleNamespace(
                version=lambda kind: "1", linear_kernels=lambda kind, n=name, k=kernel: {n: k}
            )
            monkeypatch.setitem(sys.modules, f"comfy_w6a8.kernels.{name}", kernel and module)
        monkeypatch.setattr(dispatch, "BACKENDS", (*table, "eager"))

    return install


def run_layer(m=5, n=72, k=256):
    """Runs a layer, checks its result, and returns the name of the kernel."""
    weight, x = selftest.random_weight(KIND, n, k), torch.randn(m, k, device=DEVICE).bfloat16()
    kernels.calls.clear()
    assert relative_error(kernels.linear(x, weight), REFERENCE(x, weight, None, None)) < 0.02
    (name,) = kernels.calls
    return name


def cannot_compile(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (None, "import of comfy_w6a8.kernels.first halted"),
        (cannot_compile, "Failed to find C compiler"),
        (lambda *a: REFERENCE(*a) * float("nan"), "relative error nan"),
        (lambda *a: REFERENCE(*a).roll(1, 1), "differs from the reference"),
    ],
)
def test_a_missing_broken_or_wrong_backend_gives_way_with_one_warning(backends, warnings_said, kernel, cause):
    backends(first=kernel, second=REFERENCE)
    assert [run_layer(), run_layer(200, 80)] == ["second", "second"]
    (warning,) = warnings_said()
    assert cause in warning and "runs second" in warning


def test_a_kernel_that_fails_on_one_shape_keeps_the_others(backends, warnings_said):
    backends(first=lambda x, weight, *rest: (cannot_compile if weight.shape[0] == 33 else REFERENCE)(x, weight, *rest))
    assert [run_layer(n=33), run_layer(n=33), run_layer(n=72)] == ["eager", "eager", "first"]
    (warning,) = warnings_said()
    assert "first failed (Failed to find C compiler)" in warning


def test_eager_says_that_it_is_slow_and_why(backends, warnings_said):
    backends(first=cannot_compile)
    assert run_layer() == "eager"
    (warning,) = warnings_said()
    assert "slow" in warning and "C compiler" in warning


def test_forcing(backends):
    backends(first=REFERENCE, second=cannot_compile)
    with kernels.use_backend("eager"):
        assert run_layer() == "eager"
    for name, message in (
        ("second", "C compiler"),
        ("third", "no W6A8 backend 'third'"),
        ("first/x", "no such kernel"),
    ):
        with kernels.use_backend(name), pytest.raises(UnavailableError, match=message):
            run_layer()


@pytest.mark.parametrize("damage", [b"", b"garbage", b"x" * 99])
def test_a_damaged_cache_entry_is_a_miss(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path))
    cache.store("key", b"value")
    assert (cache.load("key"), cache.load("other")) == (b"value", None)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage)
    assert cache.load("key") is None


def test_an_unwritable_cache_is_said_once(monkeypatch, tmp_path, warnings_said):
    (tmp_path / "file").touch()
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path / "file" / "cache"))
    for key in "ab":
        cache.store(key, b"value")
        assert cache.load(key) is None
    (warning,) = warnings_said()
    assert "COMFY_W6A8_CACHE" in warning


@pytest.mark.parametrize(
    ("backend", "capability", "reason"), [("cuda", (6, 1), "RTX 20"), ("triton", (7, 5), "RTX 30|No module")]
)
def test_old_cards_are_declined_with_a_reason(monkeypatch, backend, capability, reason):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    accepted, declined = dispatch.survey(DispatchKey(torch.device("cuda", 0), torch.float16), backend)
    assert not accepted
    assert any(words in declined[backend] for words in reason.split("|"))


@needs_gpu
def test_the_fastest_wins_in_each_class_and_is_remembered(backends, monkeypatch):
    def slow_when(condition):
        def kernel(x, *rest):
            torch.cuda._sleep(10_000_000 * condition(len(x)))
            return REFERENCE(x, *rest)

        return kernel

    backends(few=slow_when(lambda m: m > 32), many=slow_when(lambda m: m <= 32))
    assert [run_layer(4), run_layer(2000)] == ["few", "many"]
    forget_choices()
    monkeypatch.setattr(selftest, "check_linear", None)
    assert [run_layer(4), run_layer(2000)] == ["few", "many"]


@needs_gpu
def test_with_kitchens_cuda_off_and_no_triton_the_packs_cuda_runs(monkeypatch, caplog):
    from comfy_kitchen.registry import registry

    monkeypatch.setattr(registry, "is_available", lambda name: False)
    monkeypatch.setitem(sys.modules, "comfy_w6a8.kernels.triton", None)
    with caplog.at_level("INFO", "comfy_w6a8"):
        assert all(run_layer(m).startswith("cuda/") for m in (1, 77, 2000))
    assert "runs cuda/" in caplog.text


@needs_gpu
@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_new_row_counts_compile_nothing_and_never_wait_for_the_gpu(monkeypatch, backend):
    from comfy_w6a8.kernels.cuda import nvrtc

    weight = selftest.random_weight(KIND, 1024, 512)
    inputs = [torch.randn(m, 512, device=DEVICE).bfloat16() for m in (3, 1, 16, 77, 256, 1001, 5000)]
    compiled = []
    with kernels.use_backend(backend):
        kernels.linear(inputs[0], weight)
        if backend == "triton":  # a kernel that was tuned in an earlier process is only read from disk
            knobs = sys.modules["triton"].knobs.compilation
            monkeypatch.setattr(knobs, "listener", lambda cache_hit, **call: cache_hit or compiled.append(call))
        monkeypatch.setattr(nvrtc, "compile_source", lambda *call: compiled.append(call))
        torch.cuda.set_sync_debug_mode("error")
        try:
            for x in inputs:
                kernels.linear(x, weight)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not compiled


@needs_gpu
def test_every_kernel_follows_the_stream_and_can_be_captured():
    weight, x = selftest.random_weight(KIND, 264, 512), torch.randn(200, 512, device=DEVICE).bfloat16()
    for name, kernel in dispatch.route(KIND)[0]:
        graph = torch.cuda.CUDAGraph()
        kernel(x, weight, None, None)
        with torch.cuda.graph(graph):  # capture fails on a launch in another stream, or on a synchronisation
            out = kernel(x, weight, None, None)
        x.normal_()
        graph.replay()
        assert torch.equal(out, kernel(x, weight, None, None)), name


@needs_gpu
def test_a_new_thread_can_launch():
    expected, names = run_layer(), []
    thread = threading.Thread(target=lambda: names.append(run_layer()))
    thread.start()
    thread.join()
    assert names == [expected]
