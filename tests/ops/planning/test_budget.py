import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import convert, save, toy_model

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import INT8, OWN_FORMATS, W4A8, W6A8, Entry
from comfy_w6a8.ops.planning import budget
from comfy_w6a8.ops.planning.budget_plan import count_weights
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan, size_range
from comfy_w6a8.ops.sizes import human_size, parse_budget, parse_size
from comfy_w6a8.ops.sources import Source, open_source


def source_of(shapes):
    weights = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes)
    return Source("test", {f"blocks.0.l{i}.weight": Entry.of(weight) for i, weight in enumerate(weights)})


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("11GB", 11 * 10**9), ("11 GiB", 11 << 30), ("10.5g", 10_500_000_000), (" 10,5\xa0gb ", 10_500_000_000),
        ("800M", 8 * 10**8), (".5 Gi", 1 << 29), ("4.35GB", 4_350_000_000), ("\uff18\uff27\uff22", 8 * 10**9),
        ("12,345,678 bytes", 12_345_678), ("12345678", 12_345_678), ("0,750 GB", 750_000_000),
    ],
)  # fmt: skip
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "problem"),
    [("11", "no unit"), ("11.000 MB", "thousands or decimals"),
     ("1,500 MB", "thousands or decimals"), ("-3GB", "not a size"), ("1e9", "not a size"),
     ("", "not a size"), ("11 bananas", "not a size"), ("9" * 5000, "not a size"), ("1.2.3GB", "not a size")],
)  # fmt: skip
def test_sizes_that_are_refused(text, problem):
    with pytest.raises(W6A8Error, match=problem):
        parse_size(text)


@given(st.integers(1000, 10**12))
def test_a_size_that_is_named_as_enough_is_enough(size):
    assert size <= parse_size(human_size(size, round_up=True)) <= size * 1.011


@given(st.text("0123456789.,gGbBiM \t-e\uff11", max_size=8))
def test_any_text_is_a_size_or_a_clear_error(text):
    try:
        assert parse_size(text) >= 0
    except W6A8Error as error:
        assert "Write it like" in str(error)


SHAPES = st.tuples(st.sampled_from([256, 768, 3072]), st.sampled_from([256, 640, 3072]))


@given(st.lists(SHAPES, min_size=2, max_size=60), st.floats(0, 1.1), st.booleans())
def test_a_budget_is_never_exceeded_and_is_used(shapes, way, portable):
    source = source_of(shapes)
    least, most = size_range(source, Options(portable=portable))
    limit = int(least + way * (most - least))
    plan = make_plan(source, Options(portable=portable, budget=limit))
    size, formats = plan.file_size(source), [planned.format for planned in plan.layers if planned.format]
    assert size <= limit
    assert not formats if limit >= most else formats
    if size < 0.95 * limit:
        assert "budget" in " ".join(note.text for note in plan.notes)
        assert not formats or max(n * k for n, k in shapes) > 0.05 * limit  # only a few large layers can force it
    assert all(f.rotation == 256 or f.name == INT8.name or not portable for f in formats)
    with pytest.raises(W6A8Error, match=f"smallest possible size is {least:,} bytes"):
        make_plan(source, Options(portable=portable, budget=least - 1))


@given(st.lists(st.floats(0.05, 1), min_size=4, max_size=4), st.floats(0, 1))
def test_the_choice_is_within_one_step_of_the_best_possible(shares, way):
    weight = Entry.of(torch.empty(256, 256).half())
    by_layer = [budget.candidates((256, 256), weight, W6A8(16, 256), OWN_FORMATS, False, share) for share in shares]
    least, most = (sum(choices[end].nbytes for choices in by_layer) for end in (0, -1))
    room = int(least + way * (most - least))
    chosen = budget.allocate(by_layer, room, spare=room)
    assert sum(choice.nbytes for choice in chosen) <= room
    # Greedy steps are exact for every size that they reach. The largest step is from 8 to 16 bits.
    step = max(after.nbytes - before.nbytes for before, after in itertools.pairwise(by_layer[0]))
    rivals = [plan for plan in itertools.product(*by_layer) if sum(c.nbytes for c in plan) <= max(room - step, least)]
    assert sum(c.cost for c in chosen) <= min(sum(c.cost for c in plan) for plan in rivals) * (1 + 1e-9)


@pytest.mark.parametrize(
    ("size", "held"), [("1.4MB", W4A8.name), ("1.85 MiB", W6A8.name), ("2.3m", INT8.name), ("3.9MB", INT8.name)]
)
def test_the_file_fits_and_is_known_as_finished(tmp_path, size, held):
    source, output = (
        save(toy_model(blocks=8), tmp_path / "a.safetensors", {"a": "b" * 9000}),
        tmp_path / "b.safetensors",
    )
    assert convert(source, "-o", output, "--budget", size, "--report", tmp_path / "r.json") == 0
    assert 0.95 * parse_size(size) <= output.stat().st_size <= parse_size(size)
    assert held in {stored.format.name for stored in open_source(output).stored.values()}
    assert not make_plan(open_source(output), Options()).conversions()
    assert all(check["passed"] for check in json.loads((tmp_path / "r.json").read_text())["files"][0]["checks"])


def test_an_impossible_budget_names_one_that_works(tmp_path, capsys):
    arguments = (save(toy_model(), tmp_path / "a.safetensors"), "-o", tmp_path / "b.safetensors", "--budget")
    assert convert(*arguments, "10kB") == 1
    message = capsys.readouterr().err.strip()
    assert "a.safetensors" in message and not (tmp_path / "b.safetensors").exists()
    assert convert(*arguments, message.rpartition("at least ")[2].rstrip(".")) == 0


@given(st.lists(SHAPES, min_size=30, max_size=40), st.integers(50, 80))
def test_bits_a_weight_count_the_whole_file_over_all_weights(shapes, tenths):
    source = source_of(shapes)
    plan = make_plan(source, Options(budget=parse_budget(f"{tenths / 10}bpw")))
    assert 0.095 * tenths <= 8 * plan.file_size(source) / sum(n * k for n, k in shapes) <= 0.1 * tenths


def test_too_few_bits_a_weight_are_answered_in_bits_a_weight():
    source = source_of([(768, 256)] * 4)
    with pytest.raises(W6A8Error, match="cannot fit in 3bpw") as refusal:
        make_plan(source, Options(budget=parse_budget("3bpw")))
    enough = parse_budget(refusal.value.remedy.rpartition(" ")[2])
    assert 4.5 < enough.bits < 4.8
    assert {planned.format.name for planned in make_plan(source, Options(budget=enough)).layers} == {W4A8.name}


def test_a_quantized_file_has_as_many_weights_as_its_original(tmp_path):
    state = toy_model()
    assert convert(save(state, tmp_path / "a.safetensors"), "-o", tmp_path / "b.safetensors") == 0
    assert count_weights([open_source(tmp_path / "b.safetensors")]) == sum(tensor.numel() for tensor in state.values())
