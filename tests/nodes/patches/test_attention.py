import json
from functools import cache

import pytest
import torch
from support import DEVICE, needs_gpu, needs_host

from testbed.metrics import relative_error

needs_host()

import comfy.model_management
import comfy.model_patcher
import comfy.sampler_helpers
from comfy.ldm.modules import attention as comfy_attention
from comfy_extras.nodes_torch_compile import TorchCompileModel
from host_support import run, sample, stock_model

from comfy_w6a8.kernels import autotune
from comfy_w6a8.nodes.loading.model_copy import take_over
from comfy_w6a8.nodes.patch_switches import SWITCH
from comfy_w6a8.nodes.patches import attention, attention_kernels, attention_ranking
from comfy_w6a8.nodes.patches.attention import COMFYUI, EXACT, FASTEST, choose_attention
from comfy_w6a8.nodes.patches.attention_kernels import Call
from comfy_w6a8.nodes.patches.attention_report import advice, attention_report
from comfy_w6a8.ops.errors import W6A8Error
from testbed.families import FAMILIES

pytestmark = pytest.mark.usefixtures("folders")
DTYPE = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
CALL = Call("attention_pytorch", DEVICE, DTYPE, 1, 2, 2, 70, 70, 64)


@pytest.fixture(autouse=True)
def _fresh_rankings(tmp_path, monkeypatch):
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(attention_ranking, "_rankings", {})


@pytest.fixture
def small_calls_count(monkeypatch):
    """As if the tests' models were large, and ran on a card with fused attention."""
    monkeypatch.setattr(attention_ranking, "_FEWEST_FLOPS", 0)
    monkeypatch.setattr(attention, "_REPLACEABLE", (*attention._REPLACEABLE, "sub_quad"))


class Clock:
    """Stands in for `time`, so that a busy machine changes no ranking."""

    now = 0.0

    @classmethod
    def perf_counter(cls):
        cls.now += 0.001  # nothing takes no time
        return cls.now


class Probe:
    """A kernel that counts its calls, and can be made slow, wrong or broken."""

    def __init__(self, delay=0.0, gain=1.0, error=None):
        self.delay, self.gain, self.error, self.calls = delay, gain, error, 0

    def __call__(self, *args, **kwargs):
        self.calls += 1
        if self.error:
            raise self.error
        Clock.now += self.delay
        return comfy_attention.attention_pytorch(*args, **kwargs) * self.gain


@pytest.fixture
def installed(monkeypatch, small_calls_count):
    """Makes the given kernels the candidates, beside a slow one under the name of ComfyUI's."""
    monkeypatch.setattr(autotune, "time", Clock)
    monkeypatch.setattr(autotune, "_gpu_time", autotune._wall_time)

    def install(**kernels):
        own = Probe(delay=0.012)
        monkeypatch.setattr(attention_ranking, "candidates", lambda call: {call.comfy_kernel: own, **kernels})

    return install


@cache
def _state(name):
    return FAMILIES[name].state()


def model_of(name="flux1", choice=None):
    patcher = FAMILIES[name].load(_state(name))
    if choice:
        choose_attention(patcher, choice)
    return patcher


def one_pass(patcher, name="flux1", force_full_load=False):
    comfy.model_management.load_models_gpu([patcher], force_full_load=force_full_load)
    options = comfy.model_patcher.create_model_options_clone(patcher.model_options)
    comfy.sampler_helpers.prepare_model_patcher(patcher, {}, options)
    inputs = FAMILIES[name].inputs(patcher)
    return inputs["x"] - patcher.model.apply_model(**inputs, transformer_options=options["transformer_options"])


@pytest.mark.parametrize("name", ["flux1", "qwen_image", "z_image", "wan_i2v", "ltx_av", "minimax_h3", "sdxl"])
def test_every_choice_gives_comfyuis_result(name, small_calls_count):
    model = model_of(name)
    expected = one_pass(model, name)
    for choice, limit in ((COMFYUI, 0), (EXACT, 0.02), (FASTEST, 0.06)):
        chosen = model.clone()
        choose_attention(chosen, choice)
        assert relative_error(one_pass(chosen, name), expected) <= limit
        assert attention_report(chosen)["ran"]
    assert not attention_report(model)["ran"]


@pytest.mark.parametrize("heads_first", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (1, 9), (5, 9), (2, 5, 9), (2, 1, 1, 9)])
def test_torchs_backends_read_comfyuis_arguments(heads_first, mask_shape):
    shared = 2 if torch.__version__ >= "2.8" else 4  # its CPU kernel takes no shared heads in 2.7
    q, k, v = (torch.randn(2, tokens, heads, 16) for tokens, heads in ((5, 4), (9, shared), (9, shared)))
    q, k, v = (t.transpose(1, 2) if heads_first else t.flatten(2) for t in (q, k, v))
    options = {"mask": mask_shape and torch.randn(mask_shape), "scale": 0.1, "enable_gqa": True}
    options |= {"skip_reshape": heads_first, "skip_output_reshape": heads_first}
    got = attention_kernels.candidates(CALL)["torch_flash"](q, k, v, 4, **options)
    torch.testing.assert_close(got, comfy_attention.attention_pytorch(q, k, v, 4, **options))


@pytest.mark.parametrize("mask", [(None, False), (torch.bool, False), (torch.bool, True), (DTYPE, True)])
def test_the_check_passes_a_sound_kernel_and_stops_wrong_ones(installed, mask, warnings_said):
    def unmasked(q, k, v, heads, mask, **options):
        return comfy_attention.attention_pytorch(q, k, v, heads, **options)

    installed(sound=Probe(), scaled=Probe(gain=1.05), nan=Probe(gain=float("nan")), unmasked=unmasked)
    call = CALL._replace(batch=2, heads=4, mask_dtype=mask[0], mask_per_query=mask[1], heads_first=True)
    rejected = attention_ranking.rank(call, True).rejected
    assert all("differs from the reference" in reason for reason in rejected.values())
    assert set(rejected) == {"scaled", "nan", *(["unmasked"] if mask[0] else [])}
    assert any("scaled gives wrong results" in said for said in warnings_said())


def test_only_times_and_wrong_results_outlive_a_restart(installed):
    sound, wrong, broken = Probe(delay=0.005), Probe(gain=2), Probe(error=RuntimeError("no such kernel"))
    installed(sound=sound, wrong=wrong, broken=broken)
    assert attention_ranking.fastest(CALL, True)[0] == "sound"

    before = sound.calls
    attention_ranking._rankings.clear()
    assert attention_ranking.fastest(CALL._replace(queries=75), True)[0] == "sound"
    assert (sound.calls, wrong.calls, broken.calls) == (before, 1, 2)

    broken.error = None
    attention_ranking._rankings.clear()
    assert attention_ranking.fastest(CALL, True)[0] == "broken"


def test_disturbed_times_are_said_and_not_kept(installed, warnings_said):
    steady = Probe()

    def hindered(*args, **kwargs):
        Clock.now += 0.008 * (steady.calls > 2)  # after its check and two of its five turns
        return steady(*args, **kwargs)

    wrong = Probe(gain=2)
    installed(hindered=hindered, wrong=wrong)
    assert attention_ranking.fastest(CALL, True)[0] == "hindered"
    assert "something else used the GPU" in warnings_said()[-1]

    attention_ranking._rankings.clear()
    before = steady.calls
    attention_ranking.fastest(CALL, True)
    assert (steady.calls - before, wrong.calls) == (5, 1)  # timed again, and neither checked again


def test_running_out_of_memory_is_said_and_not_kept(installed, warnings_said):
    greedy = Probe(error=torch.OutOfMemoryError("out of memory"))
    installed(greedy=greedy)
    assert attention_ranking.fastest(CALL, True)[0] == "pytorch"
    assert "could not be checked" in warnings_said()[0]

    greedy.error = None
    attention_ranking._rankings.clear()
    assert attention_ranking.fastest(CALL, True)[0] == "greedy"


@pytest.mark.parametrize("per_query", [False, True])
def test_a_trial_of_a_long_video_stays_small(per_query):
    call = Call("attention_pytorch", DEVICE, torch.bfloat16, 2, 40, 40, 75600, 75600, 128, torch.bool, per_query)
    trial = attention_ranking._Trial(call)
    assert sum(t.nbytes for t in (trial.q, trial.k, trial.v, trial.mask)) <= 56 << 20
    assert 4 * trial.call.scores * call.width <= 275e9  # FLOPs: some 10 ms on the slowest RTX


def test_low_precision_runs_only_where_the_user_and_the_model_allow_it(installed):
    int8 = Probe(gain=1.04)
    installed(exact=Probe(delay=0.005), int8=int8)
    one_pass(model_of("wan_i2v", EXACT), "wan_i2v")
    assert not int8.calls

    model = model_of("wan_i2v", FASTEST)
    one_pass(model, "wan_i2v")
    assert attention_report(model)["ran"] == {"int8": 4, "exact": 2}  # Wan forbids it for the picture's tokens


def test_an_exact_call_does_not_take_an_inexact_kernel_that_comfyui_was_started_with(installed, monkeypatch):
    kernels = {"sage": Probe(), "exact": Probe(delay=0.005)}
    monkeypatch.setattr(attention_ranking, "candidates", lambda call: kernels)
    call = CALL._replace(comfy_function="attention_sage")
    assert [attention_ranking.fastest(call, exact)[0] for exact in (False, True)] == ["sage", "exact"]


@pytest.mark.parametrize("flag", ["sage", "flash", "split", "comfy_kitchen_int8"])
def test_only_fastest_replaces_the_kernel_that_a_flag_asked_for(installed, monkeypatch, flag):
    quick = Probe()
    installed(quick=quick)
    monkeypatch.setattr(comfy_attention, "optimized_attention", getattr(comfy_attention, f"attention_{flag}"))
    expected, model = one_pass(model_of()), model_of(choice=EXACT)
    for _ in range(2):
        assert torch.equal(one_pass(model), expected)
    assert not quick.calls

    one_pass(model := model_of(choice=FASTEST))
    assert attention_report(model)["ran"] == {"quick": 2}


def test_small_calls_are_not_timed(monkeypatch):
    other = Probe()
    monkeypatch.setattr(attention_ranking, "candidates", lambda call: {"pytorch": other, "other": other})
    cross_attention_of_sdxl = CALL._replace(batch=2, heads=10, kv_heads=10, queries=4096, keys=77)
    assert attention_ranking.fastest(cross_attention_of_sdxl, True)[0] == "pytorch"
    assert not other.calls


def test_a_call_with_an_unknown_argument_stays_with_comfyui(installed, monkeypatch):
    quick, q = Probe(), torch.randn(1, 70, 128, device=DEVICE, dtype=DTYPE)
    installed(quick=quick)

    def attend(**more):
        def model(*inputs):
            return comfy_attention.attention_pytorch(q, q, q, 2, transformer_options=inputs[-1], **more)

        model.class_obj = torch.nn.Module()
        attention.Chooser(EXACT)(model, q, q)
        return quick.calls

    assert not attend(window=16) and attend(scale=0.1)


def test_a_kernel_that_fails_in_the_model_gives_way_once(installed, warnings_said):
    fickle = Probe()
    installed(fickle=fickle)
    model = model_of(choice=EXACT)
    one_pass(model)
    fickle.error, before = RuntimeError("launch failed"), fickle.calls
    assert torch.equal(one_pass(model), one_pass(model_of()))
    assert fickle.calls == before + 1
    assert [said for said in warnings_said() if "fickle failed (launch failed)" in said] == warnings_said() != []
    assert attention_report(model)["rejected"] == {"fickle": "launch failed"}


@pytest.mark.parametrize("ours_first", [True, False])
def test_another_nodes_override_wins(installed, ours_first):
    ours, theirs, model = Probe(), Probe(), stock_model()
    installed(ours=ours)
    steps = [lambda: choose_attention(model, FASTEST), lambda: model.set_model_optimized_attention(theirs)]
    for step in steps if ours_first else reversed(steps):
        step()
    sample(model)
    assert theirs.calls and not ours.calls
    assert "another node" in attention_report(model)["text"]


def test_inspect_advises_after_a_sampler_ran_a_clone(installed):
    quick, model = Probe(), stock_model()
    installed(quick=quick)
    choose_attention(model, COMFYUI)
    assert "connect a sampler" in attention_report(model)["text"]

    assert torch.equal(sample(model.clone()), sample(stock_model()))
    assert not quick.calls
    report = json.loads(json.dumps(attention_report(model)))
    assert sum(report["ran"].values()) == 2
    assert "setting attention to 'fastest exact' would make it about" in report["text"]


@pytest.mark.parametrize(
    ("choice", "ms", "named"),
    [
        (COMFYUI, (10, 9, 9), []),
        (COMFYUI, (10, 5, 4.5), ["'fastest exact' would make it about 2.0"]),
        (COMFYUI, (10, 5, 2), ["'fastest exact' would make it about 2.0", "'fastest' would make it about 5.0"]),
        (EXACT, (10, 5, 4), ["'fastest' would make it about 1.2"]),
        (FASTEST, (10, 5, 2), []),
        (COMFYUI, (None, 5, 2), []),
    ],
)
def test_advice_names_only_large_gains(choice, ms, named):
    said = advice(choice, dict(zip(attention.CHOICES, ms, strict=True)))
    assert said.count("would") == len(named) and all(words in said for words in named)


def test_the_default_keeps_an_earlier_choice_and_a_bad_one_is_refused():
    for earlier, choice, expected in (
        (None, (), EXACT),
        (COMFYUI, (), COMFYUI),
        (FASTEST, (), FASTEST),
        (EXACT, (COMFYUI,), COMFYUI),
        (EXACT, (FASTEST,), FASTEST),
    ):
        later = (model := model_of(choice=earlier)).clone()
        choose_attention(later, *choice)
        assert attention_report(later)["choice"] == expected
        assert attention_report(model)["choice"] == (earlier or COMFYUI)
    with pytest.raises(W6A8Error, match="fastest exact"):
        choose_attention(model, "quick")


def test_the_switch_turns_it_off(installed, monkeypatch, warnings_said):
    quick = Probe()
    installed(quick=quick)
    monkeypatch.setenv(SWITCH, "attention")
    model = model_of(choice=FASTEST)
    one_pass(model)
    assert not quick.calls and SWITCH in attention_report(model)["text"]
    assert any("attention stays ComfyUI's choice" in said for said in warnings_said())


@pytest.mark.slow
def test_a_compiled_model_chooses_at_run_time_in_one_graph(installed):
    installed(quick=Probe())
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    take_over(model := model_of(choice=EXACT))  # under dynamic VRAM, the node asks the loader for a second model
    compiled = run(TorchCompileModel, model=model, backend="eager")
    for _ in range(2):
        assert relative_error(one_pass(compiled, force_full_load=True), one_pass(model_of())) < 0.02
    assert attention_report(compiled)["ran"] == {"quick": 2}
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def test_comfyuis_choice_leaves_a_compiled_model_alone():
    take_over(model := model_of(choice=COMFYUI))
    compiled = run(TorchCompileModel, model=model, backend="eager")
    with torch.compiler.set_stance("force_eager"):
        one_pass(compiled)
    assert "the model is compiled" in attention_report(compiled)["text"]


@pytest.mark.slow
@pytest.mark.parametrize("heads_first", [False, True])
def test_the_custom_op_declares_what_it_returns(heads_first):
    q, k = (torch.randn(2, tokens, 2, 64, device=DEVICE, dtype=DTYPE) for tokens in (5, 9))
    q, k = (t.transpose(1, 2) if heads_first else t.flatten(2) for t in (q, k))
    arguments = ("attention_pytorch", q, k, k.clone(), 2, None, heads_first, 0.1, False, True)
    assert set(torch.library.opcheck(attention._attend_op, arguments).values()) == {"SUCCESS"}


@needs_gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "width"), [(40, 32760, 32760, 128), (24, 4608, 4608, 128), (10, 4096, 77, 64)]
)
def test_real_shapes_rank_in_little_vram(heads, queries, keys, width):
    call = Call("attention_pytorch", DEVICE, torch.bfloat16, 1, heads, heads, queries, keys, width)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    costs, rejected = attention_ranking.rank(call, False)
    print({name: round(cost * call.scores, 3) for name, cost in costs.items()}, rejected)
    assert "differs" not in str(rejected) and {"pytorch", "torch_efficient"} <= set(costs)
    assert ("comfy_kitchen_int8" in costs) == comfy_attention.COMFY_KITCHEN_INT8_ATTENTION_IS_AVAILABLE
    assert torch.cuda.max_memory_allocated() - held < 160 << 20


@needs_gpu
@pytest.mark.parametrize("choice", attention.CHOICES)
@pytest.mark.parametrize(("heads", "queries", "keys"), [(24, 4608, 4608), (12, 20000, 512)])
def test_each_choice_is_right_at_a_real_size_and_no_slower_than_comfyui(choice, heads, queries, keys):
    q, k, v = (torch.randn(1, tokens, heads * 128, device=DEVICE, dtype=DTYPE) for tokens in (queries, keys, keys))

    def model(*inputs):
        return comfy_attention.attention_pytorch(q, k, v, heads, transformer_options=inputs[-1])

    model.class_obj, chooser = torch.nn.Module(), attention.Chooser(choice)
    works = {"comfyui": lambda: model({}), "chosen": lambda: chooser(model, q, q)}
    limit = {COMFYUI: 0, EXACT: 0.01, FASTEST: 0.06}[choice]
    assert relative_error(works["chosen"](), works["comfyui"]()) <= limit
    ((_, _, kernel),) = chooser.uses
    assert kernel == "pytorch" if choice == COMFYUI else attention_kernels.is_exact(kernel) or choice == FASTEST

    costs = autotune.race(works, DEVICE).costs
    print(kernel, costs)
    assert costs["chosen"] < 1.2 * costs["comfyui"]
