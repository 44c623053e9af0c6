import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfy_w6a8.ops.calibration import stats_file
from comfy_w6a8.ops.formats import INT8, Entry
from comfy_w6a8.ops.planning import importance
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.plan import LayerPlan, Sensitivity
from comfy_w6a8.ops.planning.planner import make_plan, size_range
from comfy_w6a8.ops.sizes import parse_budget
from comfy_w6a8.ops.sources import Source


def source_of(layers):
    weight = Entry.of(torch.empty(256, 256, dtype=torch.bfloat16, device="meta"))
    return Source("test", {f"{layer}.weight": weight for layer in layers})


def bits_of(plan):
    return {planned.name: planned.format.bits if planned.format else 16 for planned in plan.layers}


def recorded(folder, layers, sensitivities):
    path, shapes = folder / "stats.safetensors", dict.fromkeys(layers, (256, 256))
    sums, rows = dict.fromkeys(layers, torch.eye(256)[None]), dict.fromkeys(layers, 512)
    stats_file.add_run(path, shapes, {}, sums, rows, sensitivities=sensitivities)
    return (stats_file.CalibrationFile.at(path),)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.sampled_from(["", "model.", "t5xxl."]), st.randoms())
def test_each_stack_of_blocks_has_its_own_depths(counts, prefix, chance):
    expected = {f"{prefix}stack{s}.{i}.mlp.2": i / count for s, count in enumerate(counts) for i in range(count)}
    layers = [*expected, f"{prefix}time_in.proj", f"{prefix}head.0"]
    chance.shuffle(layers)
    assert importance.depths(layers) == expected


def test_spare_bytes_go_to_values_in_the_first_and_the_late_blocks():
    weight = Entry.of(torch.empty(256, 256, dtype=torch.bfloat16, device="meta"))
    source = Source("test", {f"blocks.{i}.attn.to_{part}.weight": weight for i in range(12) for part in "qkv"})
    plan = make_plan(source, Options(budget=make_plan(source, Options()).file_size(source)))
    wide = {planned.name for planned in plan.layers if planned.format.name == INT8.name}
    assert {"blocks.0.attn.to_v", "blocks.11.attn.to_v"} <= wide
    assert "blocks.1.attn.to_v" not in wide and all(layer.endswith("v") for layer in wide)


def test_single_blocks_come_after_double_blocks():
    layers = [f"model.{stack}_blocks.{i}.a" for stack, count in (("double", 2), ("single", 3)) for i in range(count)]
    assert list(importance.depths(layers).values()) == [0, 0.2, 0.4, 0.6, 0.8]


def test_the_text_stream_gives_up_its_bits_first():
    parts = ("img_mlp.0", "img_mod.lin", "txt_mlp.0", "txt_mod.lin")
    source = source_of(f"double_blocks.{i}.{part}" for i in range(1, 9) for part in parts)
    bits = bits_of(make_plan(source, Options(budget=parse_budget("5.6bpw"))))
    assert {layer for layer in bits if bits[layer] == 4} == {layer for layer in bits if "txt" in layer}


FRAGILE = ["img_mod.1", "modulation.lin", "adaLN_modulation.0", "norm1.linear", "attn.wk"]


@settings(max_examples=25)
@given(st.sampled_from(FRAGILE), st.floats(0, 0.3), st.booleans())
def test_fragile_layers_get_six_bits_before_any_other_gets_more_than_four(part, way, in_loader):
    source = source_of(f"blocks.{i}.{name}" for i in range(8) for name in (part, "attn.wv", "mlp.up"))
    least, most = size_range(source, Options())
    plan = make_plan(source, Options(budget=int(least + way * (most - least)), in_loader=in_loader))
    bits, notes = bits_of(plan), " ".join(note.text for note in plan.notes)
    narrow = sum(bits[f"blocks.{i}.{part}"] < 6 for i in range(8))
    assert (f"leaves {narrow} sensitive layer" in notes) == bool(narrow)
    if narrow:
        assert way < 0.05 and {bits[layer] for layer in bits if not layer.endswith(part)} == {4}


def test_a_measurement_overrules_the_names(tmp_path):
    layers = [f"blocks.{i}.{name}" for i in range(8) for name in ("modulation.lin", "to_q", "to_v")]
    source, limit = source_of(layers), parse_budget("5.5bpw")
    guessed = bits_of(make_plan(source, Options(budget=limit)))
    costs = {layer: 30.0 if layer.endswith("q") else 1.0 for layer in layers}
    measured = bits_of(make_plan(source, Options(budget=limit, calibration=recorded(tmp_path, layers, costs))))
    assert [guessed[f"blocks.3.{name}"] for name in ("modulation.lin", "to_q")] == [6, 4]
    assert [measured[f"blocks.3.{name}"] for name in ("modulation.lin", "to_q")] == [4, 6]


@pytest.mark.parametrize("sensitivities", [None, {"blocks.0.a": 0.0, "blocks.0.b": 0.0}])
def test_statistics_that_measured_nothing_leave_the_guess(tmp_path, sensitivities):
    layers = [f"blocks.{i}.{name}" for i in range(6) for name in "ab"]
    source, limit = source_of(layers), parse_budget("6bpw")
    plan = make_plan(source, Options(budget=limit, calibration=recorded(tmp_path, layers, sensitivities)))
    assert bits_of(plan) == bits_of(make_plan(source, Options(budget=limit)))
    assert all(planned.calibrated for planned in plan.layers)


def test_each_network_keeps_its_share_and_no_layer_is_given_up():
    def layer(name, *sensitivity):
        return LayerPlan(name, (100, 100), None, "", sensitivity=Sensitivity(*sensitivity) if sensitivity else None)

    layers = [layer("a", "one", 3e6), layer("b", "one", 1e6), layer("c", "two", 1e-6), layer("d", "two", 0), layer("e")]
    assert importance.importances(layers) == pytest.approx({"a": 150, "b": 50, "c": 200, "d": 12.5, "e": 100})


@pytest.mark.parametrize("name", ["single_blocks.1.linear1", "layers.1.mlp.gate_up"])
def test_a_layer_that_does_the_work_of_two_counts_as_both(name):
    stack = name.partition(".")[0]
    halves = [LayerPlan(f"{stack}.1.{part}", (512, 256), None, "") for part in ("gate", "up")]
    found = importance.importances([LayerPlan(name, (1024, 256), None, ""), *halves])
    assert found[name] == pytest.approx(sum(found[half.name] for half in halves))
