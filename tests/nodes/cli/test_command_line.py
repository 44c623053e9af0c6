import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import convert, header_of, needs_kitchen_oracle, save, toy_model

from comfy_w6a8 import kernels
from comfy_w6a8.ops.files import safetensors_io
from comfy_w6a8.ops.formats import OwnFormat, Spec, marker_tensor
from testbed import ROOT
from testbed.metrics import relative_error

LAYER = "blocks.1.up"


@pytest.fixture
def source(tmp_path):
    return save(toy_model(), tmp_path / "toy.safetensors", {"config": '{"é": 1}', "format": "pt"})


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "result.safetensors"


def packed(state, layer=LAYER):
    marker = json.loads(state[f"{layer}.comfy_quant"].numpy().tobytes())
    tensors = (
        state[f"{layer}.weight"],
        state[f"{layer}.weight_s_rel"].view(torch.uint8),
        state[f"{layer}.weight_s_channel"],
    )
    return kernels.Packed(*tensors, marker["group_size"], marker["convrot_groupsize"])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_conversion_and_its_report(tmp_path, output, dtype):
    dense = toy_model(dtype=dtype)
    report = tmp_path / "report.json"
    assert convert(save(dense, tmp_path / "a.safetensors"), "-o", output, "--group-size", 32, "--report", report) == 0
    result = load_file(output)
    error = relative_error(kernels.dequantize(packed(result)), dense[f"{LAYER}.weight"])
    assert 0.02 < error < 0.023
    assert all(
        torch.equal(result[name], dense[name]) for name in ("out.weight", f"{LAYER}.bias", "blocks.0.norm.weight")
    )
    (file,) = json.loads(report.read_text())["files"]
    assert {row["layer"]: row["error"] for row in file["layers"]}[LAYER] == pytest.approx(error, rel=1e-3)
    assert file["file_bytes"] == output.stat().st_size


@needs_kitchen_oracle
@pytest.mark.parametrize(("width", "group_size"), [(256, 16), (320, 32), (256, 64)])
def test_kitchen_decodes_our_files_bit_for_bit(tmp_path, output, width, group_size):
    from comfy_kitchen.tensor.w4a8_int8 import dequantize_w4a8_int8_weight

    convert(save(toy_model(width=width), tmp_path / "a.safetensors"), "-o", output, "--group-size", group_size)
    state = load_file(output)
    ours = packed(state)
    theirs = dequantize_w4a8_int8_weight(
        ours.codes, state[f"{LAYER}.weight_s_rel"], ours.row_scales, None, None, *ours[3:5], torch.float32
    )
    assert torch.equal(kernels.dequantize(ours), theirs)


def test_the_header_survives(source, output):
    convert(source, "-o", output)
    assert header_of(output).items() >= header_of(source).items()


def test_dry_run_prints_fates_and_the_exact_size(source, output, capsys):
    assert convert(source, "-o", output, "--dry-run", "--keep", "0.down") == 0
    printed = capsys.readouterr().out
    assert not output.parent.exists()
    lines = {line.split()[0]: line for line in printed.splitlines()}
    assert "w6a8_int8, group 16" in lines[LAYER] and "keep pattern" in lines["blocks.0.down"]
    convert(source, "-o", output, "--keep", "0.down")
    assert f"{output.stat().st_size:,} bytes" in printed


def test_a_batch_goes_past_a_bad_file_and_a_rerun_skips_what_is_done(tmp_path, capsys):
    models = tmp_path / "models"
    save(toy_model(), models / "a.v1.safetensors")
    save(toy_model(), models / "sub" / "z.safetensors")
    (models / "b.safetensors").write_bytes(b"not a model")
    arguments = (models, tmp_path / "absent.safetensors", "-o", models / "out")
    assert convert(*arguments) == 1
    errors = capsys.readouterr().err
    assert "b.safetensors" in errors and "absent.safetensors" in errors and "2 of 4" in errors
    made = {path.relative_to(models / "out").as_posix(): path.stat().st_mtime_ns for path in models.glob("out/**/*.*")}
    assert set(made) == {"a.v1_w6a8.safetensors", "sub/z_w6a8.safetensors"}
    save(toy_model(), models / "b.safetensors")
    assert convert(models, "-o", models / "out") == 0
    assert capsys.readouterr().out.count("skipped") == 2
    assert len(list(models.glob("out/**/*.*"))) == 3
    assert all((models / "out" / name).stat().st_mtime_ns == when for name, when in made.items())


def test_other_options_need_force(source, output, capsys):
    convert(source, "-o", output)
    assert convert(source, "-o", output, "--group-size", 64) == 1
    assert "--force" in capsys.readouterr().err
    assert packed(load_file(output)).group_size == 16
    assert convert(source, "-o", output, "--group-size", 64, "--force") == 0
    assert packed(load_file(output)).group_size == 64


def test_two_sources_of_one_name_are_refused(tmp_path, capsys):
    sources = [save(toy_model(), tmp_path / folder / "model.safetensors") for folder in "ab"]
    assert convert(*sources, "-o", tmp_path / "out") == 2
    assert "collide" in capsys.readouterr().err


def test_the_source_is_never_the_output(source, capsys):
    before = source.read_bytes()
    assert convert(source, "-o", source, "--force") == 1
    assert "the source itself" in capsys.readouterr().err
    assert source.read_bytes() == before


@pytest.mark.parametrize(("fault", "code"), [("full before", 1), ("fills", 1), ("interrupt", 130)])
def test_a_failed_conversion_leaves_the_earlier_output_and_nothing_else(
    source, output, monkeypatch, capsys, fault, code
):
    convert(source, "-o", output)
    before, encode = output.read_bytes(), OwnFormat.encode

    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def interrupt(chosen, weight, task):
        if task.layer == LAYER:
            raise KeyboardInterrupt
        return encode(chosen, weight, task)

    if fault == "full before":
        usage = shutil.disk_usage(output)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    elif fault == "fills":
        monkeypatch.setattr(os, "fsync", fail)
    else:
        monkeypatch.setattr(OwnFormat, "encode", interrupt)
    assert convert(source, "-o", output, "--force", "--group-size", 32) == code
    assert ("Stopped" if code == 130 else "space") in capsys.readouterr().err
    assert list(output.parent.iterdir()) == [output]
    assert output.read_bytes() == before


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("comfy_quant", None, "marker is missing"),
        ("weight_s_rel", None, "weight_s_rel is missing"),
        ("weight_s_channel", None, "weight_s_channel is missing"),
        ("weight_s_channel", torch.ones(3), "shape (3,)"),
        ("weight_s_rel", torch.ones(512, 8), "shape (512, 8)"),
        ("comfy_quant", torch.ones(4, dtype=torch.uint8), "not JSON"),
        ("comfy_quant", marker_tensor({"format": "w6a8_int8", "group_size": 8}), "group size 8"),
    ],
)
def test_a_damaged_layer_is_named_with_its_file(source, output, tmp_path, capsys, name, replacement, message):
    convert(source, "-o", output)
    state = load_file(output) | {f"{LAYER}.{name}": replacement}
    damaged = save({key: value for key, value in state.items() if value is not None}, tmp_path / "damaged.safetensors")
    assert convert(damaged, "--dry-run") == 1
    errors = capsys.readouterr().err
    assert f"damaged.safetensors: layer {LAYER}: " in errors and message in errors


@given(
    st.dictionaries(
        st.text(min_size=1),
        st.tuples(st.lists(st.integers(0, 5), max_size=3), st.sampled_from(["F32", "BF16", "I8", "I64"])),
    )
)
def test_the_safetensors_library_reads_what_we_write(tmp_path_factory, plan):
    tensors = {name: (torch.rand(shape) * 99).to(safetensors_io.DTYPES[dtype]) for name, (shape, dtype) in plan.items()}
    path = tmp_path_factory.mktemp("write") / "a.safetensors"
    safetensors_io.write(
        path, {n: Spec(tuple(t.shape), t.dtype) for n, t in tensors.items()}, {}, reversed(tensors.items())
    )
    ours = {
        name: safetensors_io.read_tensor(path, *place)
        for name, place in safetensors_io.read_header(path).tensors.items()
    }
    for read in (load_file(path), ours):
        torch.testing.assert_close(read, tensors, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["-m", "nodes.quantize"], ["-I", str(ROOT / "nodes" / "quantize.py")]])
def test_it_runs_as_a_module_and_by_path(source, output, command):
    subprocess.run([sys.executable, *command, source, "-o", output], cwd=ROOT, check=True)
    assert packed(load_file(output)).shape == (512, 256)
