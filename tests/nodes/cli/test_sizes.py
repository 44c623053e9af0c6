"""--sizes: several files from one reading of a source."""

import errno
import json
import os
import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import convert, save, toy_model, zero_some_weights

from comfy_w6a8.nodes.cli import flags, main
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.convert import pipeline
from comfy_w6a8.ops.families import table, z_image
from comfy_w6a8.ops.files import integrity, safetensors_io
from comfy_w6a8.ops.formats import OwnFormat
from comfy_w6a8.ops.planning.options import Options
from testbed import stored_weights

SIZES = {"int8": "--format", "w6a8": "--format", "w4a8": "--format", "7.5bpw": "--budget", "2MB": "--budget"}
ALL = ",".join(SIZES)


@pytest.fixture
def source(tmp_path):
    return save(toy_model(), tmp_path / "toy.safetensors")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def calls_of(monkeypatch, owner, name, key):
    calls, original = Counter(), getattr(owner, name)

    def counting(*arguments, **keywords):
        calls[key(*arguments)] += 1
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counting)
    return calls


def stored_as(packing):
    state = toy_model(dtype=torch.float32 if packing is None else torch.bfloat16)
    for name in [name for name in state if packing and name.endswith(("up.weight", "down.weight"))]:
        state |= {name.replace("weight", part): tensor for part, tensor in packing(state[name]).items()}
    return state


@pytest.mark.parametrize("packing", [None, stored_weights.scaled_fp8, stored_weights.int8_convrot])
def test_each_file_is_the_one_that_a_run_of_its_own_gives(tmp_path, out, packing):
    source = save(stored_as(packing), tmp_path / "toy.safetensors")
    sizes = {size.replace("7.5", "8.5"): flag for size, flag in SIZES.items()}
    assert convert(source, "-o", out, "--sizes", ",".join(sizes)) == 0
    for size, flag in sizes.items():
        assert convert(source, "-o", tmp_path / "alone" / f"toy_{size}.safetensors", flag, size) == 0
    assert files(out) == files(tmp_path / "alone")
    assert convert(source, "--verify", out, "--sizes", ",".join(sizes)) == 0


def test_the_source_is_read_once_and_equal_layers_are_quantized_once(source, out, monkeypatch):
    reads = calls_of(monkeypatch, pipeline.Conversion, "_read", lambda _, entry, *rest: entry.place)
    encodings = calls_of(monkeypatch, OwnFormat, "encode", lambda chosen, _, task: (chosen, task.layer))
    hashes = calls_of(monkeypatch, integrity, "sha256", lambda path, *rest: path)
    assert convert(source, "-o", out, "--sizes", ALL) == 0
    assert list(reads.values()) == [1] * len(toy_model()) and set(encodings.values()) == {1} and hashes == {source: 1}
    assert convert(source, "-o", out, "--sizes", ALL) == 0
    assert reads.total() == len(toy_model()) and hashes == {source: 2}


def test_no_writer_waits_for_a_tensor_out_of_turn(tmp_path, out, monkeypatch):
    """One that came early would wait in RAM. A large budget leaves FP8 layers as they are stored."""
    source, orders = save(stored_as(stored_weights.scaled_fp8), tmp_path / "toy.safetensors"), []
    in_file_order = safetensors_io._in_file_order

    def watched(specs, tensors):
        tensors = list(tensors)
        orders.append([name for name, _ in tensors] == list(specs))
        return in_file_order(specs, tensors)

    monkeypatch.setattr(safetensors_io, "_in_file_order", watched)
    assert convert(source, "-o", out, "--sizes", "w4a8,2MB,int8", "--keep", "0.up") == 0
    assert orders == [True] * 3


def test_a_rerun_makes_only_what_is_missing_or_damaged_and_overwrites_nothing(source, out, tmp_path, capsys):
    assert convert(source, "-o", out, "--sizes", ALL) == 0
    whole = files(out)
    (out / "toy_int8.safetensors").unlink()
    zero_some_weights(out / "toy_w4a8.safetensors")
    (out / "toy_2MB.safetensors").write_bytes(b"mine")
    assert convert(source, "-o", out, "--sizes", ALL, "--report", tmp_path / "r.json") == 1
    assert files(out) == whole | {"toy_2MB.safetensors": b"mine"}
    assert "1 of 5 files failed" in capsys.readouterr().err

    report = json.loads((tmp_path / "r.json").read_text())
    assert [file["status"] for file in report["files"]] == ["converted", "skipped", "converted", "skipped", "failed"]
    assert [file["output"] for file in report["files"]] == [str(out / f"toy_{size}.safetensors") for size in SIZES]
    assert report["version"] == 1 and 7.1 < report["files"][3]["bits_per_weight"] <= 7.5


def test_a_size_can_be_added_to_the_file_of_a_plain_run(source, out, capsys):
    assert convert(source, "-o", out) == 0
    assert convert(source, "-o", out, "--sizes", "w6a8,int8") == 0
    assert "toy_w6a8.safetensors: finished earlier" in capsys.readouterr().out and len(files(out)) == 2


def test_five_bits_come_only_when_asked_and_the_converter_says_what_opens_them(source, out, capsys):
    assert convert(source, "-o", out, "--sizes", "6.6bpw") == 0
    printed = capsys.readouterr().out
    assert "W5A8" not in printed and "Loads in: ComfyUI 0.3" in printed
    assert convert(source, "-o", out, "--sizes", "6.6bpw", "--format", "w5a8") == 0
    printed = capsys.readouterr().out
    assert "toy_w5a8_6.6bpw" in printed and "W5A8" in printed and "Loads in: Only a ComfyUI with" in printed


def test_a_size_that_cannot_be_met_or_written_does_not_stop_the_others(source, out, monkeypatch, capsys):
    write = safetensors_io.write

    def failing(path, specs, metadata, tensors, *rest):
        def filling():
            yield next(tensors)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        write(path, specs, metadata, filling() if "int8" in path.name else tensors, *rest)

    monkeypatch.setattr(safetensors_io, "write", failing)
    assert convert(source, "-o", out, "--sizes", "int8,2bpw,w4a8") == 1
    errors = capsys.readouterr().err
    assert "toy_int8.safetensors: writing it failed" in errors and "cannot fit in 2bpw" in errors
    assert list(files(out)) == ["toy_w4a8.safetensors"] and convert("--verify", out) == 0


def test_the_disk_must_take_all_sizes_at_once(source, out, monkeypatch, capsys):
    usage = shutil.disk_usage(source)._replace(free=700_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert convert(source, "-o", out, "--sizes", "int8,w4a8") == 1
    assert "of which the other sizes take" in capsys.readouterr().err and list(files(out)) == ["toy_int8.safetensors"]


@pytest.mark.parametrize("fault", ["NaN", "Ctrl-C"])
def test_a_fault_of_the_source_or_an_interruption_leaves_no_file(tmp_path, out, monkeypatch, capsys, fault):
    state, encode = toy_model(), OwnFormat.encode

    def interrupted(chosen, weight, task):
        if task.layer == "blocks.1.up":
            raise KeyboardInterrupt
        return encode(chosen, weight, task)

    if fault == "NaN":
        state["blocks.1.up.weight"][3, 3] = torch.nan
    else:
        monkeypatch.setattr(OwnFormat, "encode", interrupted)
    code = convert(save(state, tmp_path / "toy.safetensors"), "-o", out, "--sizes", "int8,w4a8")
    assert (code, files(out)) == (1 if fault == "NaN" else 130, {})
    assert capsys.readouterr().err.count("layer blocks.1.up" if fault == "NaN" else "Stopped") == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("--sizes int8,w4a8 -o a.safetensors", "2 sizes cannot go into one file"),
        ("--sizes int8,q4_k -o out", "'q4_k'. List formats"),
        ("--sizes auto -o out", "'auto'. List formats"),
        ("--sizes 10,5GB -o out", "'10' has no unit"),
        ("--sizes int8 --budget 1GB -o out", "--budget cannot go with --sizes"),
        ("--sizes int8 --format w4a8 -o out", "changes none of the --sizes"),
        ("--sizes 1GB --format w4a8 -o out", "cannot go with the format w4a8"),
    ],
)
def test_a_bad_list_is_refused_before_any_work(source, monkeypatch, capsys, arguments, said):
    monkeypatch.chdir(source.parent)
    assert convert(source, *arguments.split()) == 2
    assert said in capsys.readouterr().err and list(source.parent.iterdir()) == [source]


def names(text):
    return [size.name for size in flags.sizes_from(main._parser().parse_args([f"--sizes={text}"]), Options())]


def test_a_list_as_people_type_it():
    assert names(" INT8, 11 GB\uff0c5.50 bits/weight, 11gb,int8,") == ["int8", "11GB", "5.5bpw"]


@given(st.lists(st.sampled_from([*SIZES, "1", ".", "..", "/", "\\", ",", " ", "GB", "é", "\u0663"]), max_size=5))
def test_a_name_is_never_a_path(words):
    try:
        made = names("".join(words))
    except W6A8Error:
        return
    assert made and all(name.replace(".", "").isalnum() and name.isascii() for name in made)


def test_a_finished_file_with_dense_refiners_is_skipped_and_reported_as_it_is(tmp_path, out, monkeypatch):
    state = toy_model() | {"noise_refiner.0.attention.k_norm.weight": torch.ones(8)}
    state |= {f"noise_refiner.0.feed_forward.w{i}.weight": torch.randn(256, 256) for i in (1, 2)}
    arguments = (save(state, tmp_path / "z.safetensors"), "-o", out, "--report", tmp_path / "r.json")

    def refiner(*more):
        assert convert(*arguments, *more) == 0
        (file,) = json.loads((tmp_path / "r.json").read_text())["files"]
        assert file["file_bytes"] == (out / "z_w6a8.safetensors").stat().st_size
        return file["status"], {row["format"] for row in file["layers"] if "refiner" in row["layer"]}, file["bytes"]

    with monkeypatch.context() as released:
        released.setattr(table, "FAMILIES", (z_image.Z_IMAGE._replace(int8="", keep=r"_refiner\."),))
        _, formats, size = refiner()
    assert formats == {"float32"} and refiner() == ("skipped", formats, size)
    assert refiner("--force")[:2] == ("converted", {"int8_tensorwise"})
