"""The format option gives a uniform model, and never quantizes a layer again to as many bits or more."""

import json
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from source_support import DOWN, UP, comfy_layer, under
from support import convert, header_of, save, toy_model

from comfy_w6a8.ops.formats import INT8, W4A8, W6A8, marker_tensor
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import open_source

NAMES = {"int8": INT8.name, "w6a8": W6A8.name, "w4a8": W4A8.name}


def formats_in(path):
    return Counter(stored.format.name for stored in open_source(path).stored.values())


def planned(path, name):
    """The formats that layers would be quantized to, and whether a loader may map the file."""
    source = open_source(path, target=name)
    conversions = make_plan(source, Options(format=name)).conversions()
    return Counter(chosen.name for _, chosen in conversions.values()), source.native


@pytest.mark.parametrize("name", NAMES)
def test_a_uniform_file_is_finished_until_fewer_bits_are_asked_for(tmp_path, name):
    source = save(toy_model(width=320), tmp_path / "a.safetensors")
    assert convert(source, "-o", tmp_path / "out", "--format", name, "--keep", "1.down") == 0
    output = tmp_path / "out" / f"a_{name}.safetensors"
    assert formats_in(output) == {NAMES[name]: 3}
    assert json.loads(header_of(output)["comfy_w6a8"])["oldest_comfyui"] == ("0.38.0" if name == "w6a8" else "0.33.0")
    assert convert(source, "--verify", tmp_path / "out", "--format", name) == 0
    assert planned(output, "auto") == ({}, True)
    for asked in NAMES:
        narrower = list(NAMES).index(asked) > list(NAMES).index(name)
        assert planned(output, asked) == (({NAMES[asked]: 3}, False) if narrower else ({}, True))


@pytest.mark.parametrize("in_header", [False, True])
def test_an_int8_convrot_file_of_another_converter(tmp_path, capsys, in_header):
    state, metadata = toy_model(), {}
    for layer in (UP, DOWN, "blocks.1.up"):
        state |= under(layer, comfy_layer("int8 convrot", state[f"{layer}.weight"])[0])
    if in_header:
        names = [name for name in state if name.endswith(".comfy_quant")]
        markers = {name.rpartition(".")[0]: json.loads(state.pop(name).numpy().tobytes()) for name in names}
        metadata["_quantization_metadata"] = json.dumps({"layers": markers})
    path = save(state, tmp_path / "a.safetensors", metadata)
    assert planned(path, "int8") == ({}, True)
    assert planned(path, "auto") == ({W6A8.name: 4}, False)
    assert convert(path, "--dry-run") == 0 and "3 requantized from INT8" in capsys.readouterr().out
    assert convert(path, "-o", tmp_path / "b.safetensors", "--format", "int8") == 0
    assert "3 of 6 layers quantized already (3 INT8 convrot) and left as they are" in capsys.readouterr().out
    assert torch.equal(open_source(tmp_path / "b.safetensors").tensors[f"{UP}.weight"].read(), state[f"{UP}.weight"])


@pytest.mark.parametrize("case", ["e4m3", "int8 rows"])
def test_other_8_bit_layers_become_int8_convrot(tmp_path, case):
    state = toy_model()
    state |= under(UP, comfy_layer(case, state[f"{UP}.weight"])[0])
    assert planned(save(state, tmp_path / "a.safetensors"), "int8") == ({INT8.name: 4}, False)


def test_a_budget_needs_no_six_bit_layer_and_verify_lists_every_format(tmp_path, capsys):
    source, output = save(toy_model(blocks=8), tmp_path / "a.safetensors"), tmp_path / "b.safetensors"
    assert convert(source, "-o", output, "--budget", "3MB") == 0
    assert set(formats_in(output)) == {INT8.name} and planned(output, "auto") == ({}, True)
    assert convert(source, "-o", output, "--budget", "2.1MB", "--force") == 0
    capsys.readouterr()
    assert convert("--verify", output) == 0
    counts, printed = formats_in(output), capsys.readouterr().out
    assert (
        f"{counts[INT8.name]} INT8 convrot layers" in printed and f"{counts[W6A8.name]} W6A8 group 16 layers" in printed
    )


def test_a_format_and_a_budget_are_refused_together(tmp_path, capsys):
    assert convert(tmp_path / "a.safetensors", "--dry-run", "--budget", "3MB", "--format", "int8") == 2
    assert "cannot go with the format int8" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [(), ("--budget", "450kB"), ("--format", "w4a8")])
def test_a_layer_that_must_not_round_its_activations_keeps_that_in_its_next_format(tmp_path, flags):
    source, wide, narrow = (tmp_path / f"{name}.safetensors" for name in "abc")
    assert convert(save(toy_model(), source), "-o", wide, "--format", "int8") == 0
    state = load_file(wide)
    state["blocks.0.up.comfy_quant"] = marker_tensor(INT8(0, 256, weight_only=True).marker())
    assert convert(save(state, source), "-o", narrow, *flags) == 0
    stored = {layer: held.format for layer, held in open_source(narrow).stored.items()}
    assert [layer for layer, held in stored.items() if held.weight_only] == ["blocks.0.up"]
    assert stored["blocks.0.up"].bits < 8


def test_a_setting_that_a_finished_file_does_not_name_had_its_default():
    recorded = Options(group_size=32).recorded()
    del recorded["portable"]
    assert Options(group_size=32).match(recorded)
    assert not Options(group_size=32, portable=True).match(recorded) and not Options().match(recorded)
