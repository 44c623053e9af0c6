"""Choosing a kernel, and what happens when one is absent, wrong or broken."""

import sys
import threading

import pytest
import torch
from dispatch_support import KEY, REFERENCE, as_kernel, forget_choices
from support import DEVICE, needs_gpu

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Fusion, autotune, cache, devices, dispatch, eager, operands, ranking, selftest
from comfy_w6a8.kernels.backend import ALL_FUSIONS
from comfy_w6a8.kernels.types import Call, DispatchKey, UnavailableError
from comfy_w6a8.ops.quantize.quantizer import in_pieces
from testbed.metrics import relative_error

pytestmark = pytest.mark.usefixtures("fresh_choices")


def run_layer(m=5, n=72, k=256):
    """Runs a layer, checks its result, and returns the name of the kernel."""
    weight, x = selftest.random_weight(KEY, n, k), torch.randn(m, k, device=DEVICE).bfloat16()
    with kernels.use_backend("eager"):
        expected = x.float() @ kernels.dequantize(weight).t()
    kernels.calls.clear()
    assert relative_error(kernels.linear(x, weight), expected) < 0.02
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
    backends(
        first=lambda x, layers, fusion: (cannot_compile if layers[0].spec.weight.n == 33 else REFERENCE)(
            x, layers, fusion
        )
    )
    assert [run_layer(n=33), run_layer(n=33), run_layer(n=72)] == ["eager", "eager", "first"]
    (warning,) = warnings_said()
    assert "first failed (Failed to find C compiler)" in warning


@pytest.mark.parametrize(
    ("cuda", "tries_triton"),
    [(REFERENCE, False), (cannot_compile, True), (None, True), (as_kernel(REFERENCE, timed_rows=768), True)],
)
def test_triton_is_tried_only_where_no_cuda_kernel_takes_many_rows(backends, cuda, tries_triton):
    tried = []
    backends(cuda=cuda, triton=lambda *operands: tried.append(True) or REFERENCE(*operands))
    run_layer(2000)
    assert bool(tried) == tries_triton
    with kernels.use_backend("triton"):
        assert run_layer(2000) == "triton"


def test_a_row_kernel_is_checked_at_the_first_start_only(backends, monkeypatch):
    norms = []
    backends(first=REFERENCE)
    operations = sys.modules["comfy_w6a8.kernels.first"].BACKEND.operations
    operations["head_norm"] = lambda *operands: norms.append(operands) or eager.head_norm(*operands)
    monkeypatch.setattr(dispatch, "_stored_as", lambda key, *facts: repr(facts))  # as on a GPU
    for expected in (3, 4):  # the check has two cases
        forget_choices()
        kernels.head_norm(torch.randn(1, 2, 3, 64, device=DEVICE), torch.ones(64, device=DEVICE), 1e-6)
        assert len(norms) == expected


def test_eager_says_that_it_is_slow_and_why(backends, warnings_said):
    backends(first=cannot_compile)
    assert run_layer() == "eager"
    (warning,) = warnings_said()
    assert "slow" in warning and "C compiler" in warning


def test_an_int8_layer_with_a_rotation_of_16_is_right_and_says_that_it_is_slow(warnings_said):
    dense, x = torch.randn(136, 3360, device=DEVICE), torch.randn(2, 20, 3360, device=DEVICE).bfloat16()
    step = 1 - 2 * torch.eye(4, device=DEVICE).flip(0)
    rotated = (dense.view(-1, 16) @ torch.kron(step, step) / 4).view_as(dense)
    scales = rotated.abs().amax(dim=1) / 127
    weight = kernels.Packed.of_int8((rotated / scales[:, None]).round().to(torch.int8), scales, 16)
    assert relative_error(kernels.linear(x, weight), x.float() @ dense.t()) < 0.02
    (warning,) = warnings_said()
    assert "slow" in warning and "no kernel for rotation 16" in warning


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


def test_forcing_holds_for_its_own_thread_only(backends):
    backends(first=REFERENCE)
    names = []
    with kernels.use_backend("eager"):
        thread = threading.Thread(target=lambda: names.append(run_layer()))
        thread.start()
        thread.join()
        names.append(run_layer())
    assert names == ["first", "eager"]


def test_a_kernel_gets_only_the_calls_and_the_fusions_that_it_declares(backends):
    seen = []
    backends(
        few=as_kernel(REFERENCE, suits=lambda call: call.m == 1),
        many=lambda x, layers, fusion: seen.append(fusion.act) or REFERENCE(x, layers, fusion),
    )
    assert run_layer(m=1) in ("few", "many") and run_layer(m=2) == "many"
    weight, x = selftest.random_weight(KEY, 72, 256), torch.randn(3, 256, device=DEVICE).bfloat16()
    assert torch.equal(
        kernels.linear(x, weight, None, Fusion("silu")), kernels.linear(torch.nn.functional.silu(x), weight)
    )
    assert seen and not any(seen)


@pytest.mark.parametrize("fusion", sorted(ALL_FUSIONS - {"prefix"}))
def test_a_kernel_that_gets_any_fusion_wrong_is_rejected(fusion):
    def ignores_it(x, layers, fusion):
        return REFERENCE(x[..., : layers[0].spec.weight.k], layers, fusion)

    rejected = ranking.rejections({"kernel": as_kernel(ignores_it, fuses=frozenset({fusion}))}, KEY, None)
    assert "differs from the reference" in rejected["kernel"]


@pytest.mark.parametrize(("checked", "misread"), [(5, 5), (3, 3), (5, 6)])
def test_a_kernel_that_misreads_the_top_plane_of_odd_rows_is_rejected(checked, misread):
    """Of the width that is checked, or of a layer that is joined to it."""

    def spoilt(layer):
        codes = layer.weight.codes.clone()
        codes[1::2, -layer.spec.weight.k // 8 :] = codes[1::2, -layer.spec.weight.k // 8 :].roll(1, dims=1)
        return layer._replace(weight=layer.weight._replace(codes=codes)) if layer.weight.bits == misread else layer

    wrong = as_kernel(lambda x, layers, fusion: REFERENCE(x, list(map(spoilt, layers)), fusion), joins=True)
    offered = {"wrong": wrong, "right": as_kernel(REFERENCE, joins=True)}
    assert ranking.rejections(offered, KEY._replace(bits=checked, rotation=64), None).keys() == {"wrong"}


def test_only_a_wrong_result_is_kept_for_the_next_start(monkeypatch, tmp_path):
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path))
    first = {"unlucky": as_kernel(cannot_compile), "wrong": as_kernel(lambda *a: -REFERENCE(*a))}
    assert ranking.rejections(first, KEY, "card").keys() == {"unlucky", "wrong"}
    assert ranking.rejections(dict.fromkeys(first, eager.KERNEL), KEY, "card").keys() == {"wrong"}


@pytest.mark.parametrize("message", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDA error: out of memory"])
def test_a_lack_of_memory_in_the_check_is_no_verdict(backends, message):
    errors = [RuntimeError(message)]

    def kernel(*operands):
        if errors:
            raise errors.pop()
        return REFERENCE(*operands)

    backends(first=kernel)
    with pytest.raises(RuntimeError, match=message):
        run_layer()
    assert run_layer() == "first"


def test_autocast_does_not_spoil_the_reference():
    expected = selftest.linear_cases(KEY)
    with torch.autocast(DEVICE.type, torch.float16):
        cases = selftest.linear_cases(KEY)
    assert all(torch.equal(a.expected, b.expected) for a, b in zip(cases, expected, strict=True))


def failing_timer(*_):
    raise RuntimeError("CUDA error: unspecified launch failure")


@pytest.mark.parametrize(
    ("free", "timer", "warning", "kept"),
    [
        (1 << 30, lambda *_: autotune.Times({"a": 1.0}, False), None, True),
        (1 << 30, lambda *_: autotune.Times({"a": 1.0}, True), "something else used the GPU", False),
        (1 << 30, failing_timer, "unspecified launch failure", False),
        (100 << 20, None, "too little VRAM", False),
    ],
)
def test_only_calm_timings_are_kept_and_none_fails_the_run(
    monkeypatch, tmp_path, warnings_said, free, timer, warning, kept
):
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path))
    monkeypatch.setattr(devices, "free_memory", lambda device: free)
    monkeypatch.setattr(ranking, "_time_class", timer)
    ranking.timed_costs({"a": eager.KERNEL}, KEY, "card")
    assert (cache.load("card") is not None) == kept
    assert [warning in said for said in warnings_said()] == ([True] if warning else [])


def test_scattered_samples_count_as_disturbed():
    assert autotune._is_scattered([100, 400, 380, 105, 900]) and not autotune._is_scattered([4000, 100, 104, 99, 101])


def test_a_faster_gemm_that_lacks_the_fusions_wins_only_plain_calls():
    x = torch.empty(4096, 256, dtype=torch.bfloat16, device=DEVICE)
    layers = [operands.layer(x, selftest.random_weight(KEY, 256, 256))]
    table = {"ours": as_kernel(None, fuses=ALL_FUSIONS), "theirs": as_kernel(None)}
    ranked = ranking.Ranking(table, {}, {"square 4096": {"ours": 110, "theirs": 100, ranking.EXTRA_PASS: 30}})
    assert ranked.order(Call.of(x, layers, Fusion())) == ["theirs", "ours"]
    assert ranked.order(Call.of(x, layers, Fusion("layer_norm"))) == ["ours", "theirs"]


def test_eager_is_timed_only_on_cards_that_may_lack_tensor_cores(monkeypatch):
    timed = []
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA GeForce")
    monkeypatch.setattr(ranking, "timed_costs", lambda kernels, *_: timed.append(list(kernels)) or {})
    for capability in ((7, 5), (8, 6)):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, c=capability: c)
        ranking.rank(
            dict.fromkeys(["a", "b", "eager"], eager.KERNEL), {}, KEY._replace(device=torch.device("cuda", 0)), {}
        )
    assert timed == [["a", "b", "eager"], ["a", "b"]]


def test_zluda_gets_no_kernel_that_assumes_an_nvidia_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Radeon RX 6800 [ZLUDA]")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 8))
    accepted, declined = dispatch.survey(DispatchKey(torch.device("cuda", 0), torch.float16))
    assert list(accepted) == ["eager"] and all("ZLUDA" in why or "No module" in why for why in declined.values())


@pytest.mark.parametrize("has_wmma", [False, True])
def test_kitchens_hip_gemm_needs_matrix_cores(monkeypatch, has_wmma):
    from comfy_kitchen.registry import registry

    monkeypatch.setattr(torch.version, "hip", "7.2")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "AMD Radeon")
    monkeypatch.setattr(registry, "is_available", lambda name: name == "hip")
    monkeypatch.setattr("comfy_kitchen.backends.hip.has_wmma", lambda: has_wmma)
    accepted, declined = dispatch.survey(DispatchKey(torch.device("cuda", 0), torch.float16, bits=8), "kitchen")
    assert bool(accepted) == has_wmma and (has_wmma or "no matrix cores" in declined["kitchen"])


def test_quantizing_shrinks_its_pieces_on_an_apple_gpu_too():
    def work(span):
        if span.stop - span.start > 2:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 18.01 GB)")

    assert [span.stop for span in in_pieces(work, 7, 8)] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("damage", [b"", b"garbage", b"x" * 99])
def test_a_damaged_cache_entry_is_a_miss(monkeypatch, tmp_path, damage):
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path))
    cache.store("key", b"value")
    assert (cache.load("key"), cache.load("other")) == (b"value", None)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(damage)
    assert cache.load("key") is None


def test_the_cache_folder_may_begin_with_a_tilde(monkeypatch, tmp_path):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("COMFY_W6A8_CACHE", "~/kernels")
    assert cache.folder() == tmp_path / "kernels"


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
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA GeForce")
    accepted, declined = dispatch.survey(DispatchKey(torch.device("cuda", 0), torch.float16), backend)
    assert not accepted
    assert any(words in declined[backend] for words in reason.split("|"))


@needs_gpu
def test_the_fastest_wins_in_each_class_and_is_remembered(backends, monkeypatch):
    def slow_when(condition):
        def kernel(x, *rest):
            torch.cuda._sleep(100_000_000 * condition(len(x)))  # longer than any wait for a shared card
            return REFERENCE(x, *rest)

        return kernel

    monkeypatch.setattr(
        autotune, "_is_scattered", lambda samples: False
    )  # or parallel tests would keep it off the disk
    backends(few=slow_when(lambda m: m > 32), many=slow_when(lambda m: m <= 32))
    assert [run_layer(4), run_layer(2000)] == ["few", "many"]
    forget_choices()
    monkeypatch.setattr(ranking, "_time_class", None)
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
def test_new_row_counts_compile_nothing_and_never_wait_for_the_gpu(monkeypatch, tmp_path, backend):
    """Loading a build is watched, and not compiling it, because a build on disk would hide that."""
    from comfy_w6a8.kernels.cuda import builds, driver

    builds.load.cache_clear()
    weight = selftest.random_weight(KEY, 1024, 512)
    inputs = [torch.randn(m, 512, device=DEVICE).bfloat16() for m in (3, 1, 16, 77, 256, 1001, 5000)]
    compiled = []
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path))  # so the first call checks every kernel, as on a new card
    with kernels.use_backend(backend):
        kernels.linear(inputs[0], weight)
        if backend == "triton":
            runtime = sys.modules["triton"].knobs.runtime
            monkeypatch.setattr(runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"]))
        monkeypatch.setattr(driver, "Function", lambda *build: compiled.append(build[1]))
        torch.cuda.set_sync_debug_mode("error")
        try:
            for x in inputs:
                kernels.linear(x, weight)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not compiled


@needs_gpu
def test_every_kernel_follows_the_stream_and_can_be_captured():
    torch.cuda.empty_cache()  # on a full card, a new stream needs what torch has kept
    weight, x = selftest.random_weight(KEY, 264, 512), torch.randn(200, 512, device=DEVICE).bfloat16()
    for name in [name for backend in dispatch.survey(KEY)[0] for name in dispatch.route(KEY, backend).ranking.kernels]:
        if name.startswith("triton") and torch.cuda.get_allocator_backend() == "cudaMallocAsync":
            continue  # Triton's launcher refuses the memory that this allocator gives a graph
        graph = torch.cuda.CUDAGraph()

        def kernel(name=name):
            with kernels.use_backend(name):
                return kernels.linear(x, weight)

        kernel()
        with torch.cuda.graph(graph):  # capture fails on a launch in another stream, or on a synchronisation
            out = kernel()
        x.normal_()
        graph.replay()
        assert torch.equal(out, kernel()), name
        del out  # cudaMallocAsync would free it inside the next capture


@needs_gpu
def test_a_new_thread_can_launch():
    expected, names = run_layer(), []
    thread = threading.Thread(target=lambda: names.append(run_layer()))
    thread.start()
    thread.join()
    assert names == [expected]
