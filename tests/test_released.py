"""What the manual shows of both releases (commits 7775333 and ab5df82) keeps working, and their files still open.

Optional things may be added at the end. Nodes are pinned in nodes/definitions/test_interface.py.
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import convert, needs_host, zero_some_weights

from comfy_w6a8 import kernels, ops
from comfy_w6a8.nodes.cli import main
from comfy_w6a8.ops.calibration.stats_file import Statistics
from comfy_w6a8.ops.convert.verify import verify
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import open_source
from testbed import ROOT
from testbed.metrics import relative_error

FILES = ROOT / "tests" / "fixtures" / "released"
SECOND = FILES / "second"
both_releases = pytest.mark.parametrize("release", [FILES, SECOND], ids=["first", "second"])


@pytest.mark.parametrize(
    ("function", "released"),
    [(ops.quantize_weight, ["weight", "group_size=16", "effort='auto'"]), (kernels.use_backend, ["name"])],
)
def test_library_functions_take_the_same_arguments(function, released):
    parameters = inspect.signature(function).parameters.values()
    spelled = [p.name + ("" if p.default is p.empty else f"={p.default!r}") for p in parameters]
    assert spelled[: len(released)] == released and all("=" in word for word in spelled[len(released) :])


def test_calls_counts_the_kernels_that_ran():
    weight, before = ops.quantize_weight(torch.ones(64, 64)), Counter(kernels.calls)
    with kernels.use_backend("eager"):
        torch.nn.functional.linear(torch.ones(1, 64), weight)
    assert (kernels.calls - before).total() == 1


# Each flag with a value that it takes, and what it is when left out.
FLAGS = {
    "-o a": ("output", None), "--output a": ("output", None), "--verify a": ("verify", None),
    **{f"--group-size {size}": ("group_size", 16) for size in (16, 32, 64)},
    **{f"--effort {effort}": ("effort", "auto") for effort in ("auto", "fast", "best")},
    "--device cuda:1": ("device", "auto"), "--budget 11GB": ("budget", None), "--report a": ("report", None),
    **{f"--{name} a --{name} b": (name, []) for name in ("keep", "include", "calibration")},
    **{f"--{name}": (name.replace("-", "_"), False) for name in ("portable", "rank", "dry-run", "doctor", "force")},
}  # fmt: skip


@pytest.mark.parametrize("words", FLAGS)
def test_flags(words):
    (name, default), parser = FLAGS[words], main._parser()
    assert getattr(parser.parse_args([]), name) == default
    given = getattr(parser.parse_args(["one", "two", *words.split()]), name)
    assert " ".join(map(str, given if isinstance(given, list) else [given])) == (
        " ".join(words.split()[1::2]) or "True"
    )


def test_exit_codes(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    assert convert(FILES / "source.sft", "--dry-run") == 0
    assert convert(tmp_path / "absent.safetensors", "--dry-run") == 1
    assert convert(FILES / "source.sft", "--dry-run", "--keep", "(") == 2
    with pytest.raises(SystemExit, match="2"):
        convert(FILES / "source.sft")
    monkeypatch.setattr(main.batch, "prepare", interrupt)
    assert convert(FILES / "source.sft", "--dry-run") == 130


def test_the_package_declares_its_command_and_what_it_needs():
    project = pytest.importorskip("tomllib").loads((ROOT / "pyproject.toml").read_text())["project"]
    assert project["scripts"]["w6a8-quantize"] == "comfy_w6a8.nodes.quantize:main"
    required = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert project["dependencies"] == required and "gguf" in project["optional-dependencies"]


def test_kernel_names(monkeypatch):
    from comfy_w6a8.kernels import cuda, dispatch
    from comfy_w6a8.kernels.cuda import builds, programs
    from comfy_w6a8.kernels.types import DispatchKey

    assert {"cuda", "triton", "kitchen", "eager"} <= set(dispatch.BACKENDS)
    monkeypatch.setattr(programs, "architecture", lambda device: 90)
    monkeypatch.setattr(builds, "compile_ahead", lambda *build: None)
    offered = cuda.BACKEND.linear_kernels(DispatchKey(torch.device("cuda", 0), torch.bfloat16))
    assert {f"cuda/{name}" for name in ("wgmma", "mma", "mma-wide", "fused", "gemv", "fused-wgmma")} <= set(offered)
    assert {"tma", "tiled", "narrow"} <= set(pytest.importorskip("comfy_w6a8.kernels.triton.gemm").GEMMS)


@pytest.mark.slow
def test_environment_variables(tmp_path):
    script = """
import testbed, torch
from comfy_w6a8 import kernels, nodes, ops
from comfy_w6a8.nodes.quantize import main
main(["--doctor", "--device", "cpu"])
torch.nn.functional.linear(torch.ones(1, 64), ops.quantize_weight(torch.ones(64, 64)))
"""
    chosen = {"COMFY_W6A8_CACHE": str(tmp_path), "COMFY_W6A8_BACKEND": "cuda/mma"}
    run = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=os.environ | chosen, capture_output=True, text=True
    )
    assert str(tmp_path) in run.stdout
    assert run.returncode and "'cuda/mma' cannot run on cpu" in run.stderr


def released_report(release=FILES):
    return json.loads((release / "report.json").read_text())


@both_releases
def test_a_checkpoint_of_mixed_formats_opens_whole(release):
    source, (then,) = open_source(release / "mixed.sft"), released_report(release)["files"]
    rows = {row["layer"]: row for row in then["layers"] if row["quantized"]}
    assert {layer: stored.format.name for layer, stored in source.stored.items()} == {
        layer: row["format"] for layer, row in rows.items()
    }
    assert len({row["format"] for row in rows.values()}) == 3
    assert source.native and source.metadata["config"] == '{"a": 1}'
    assert source.tensors.keys() == load_file(release / "mixed.sft").keys()
    assert not make_plan(source, Options()).conversions()
    errors = verify(release / "mixed.sft", FILES / "source.sft").errors
    assert errors == pytest.approx({layer: row["error"] for layer, row in rows.items()}, rel=0.04)


def test_the_checksums_of_the_second_release_are_checked(tmp_path, capsys):
    made = open_source(SECOND / "mixed.sft").record
    assert (made.source, made.crc32.keys()) == ("source.sft", load_file(SECOND / "mixed.sft").keys())
    assert convert(FILES / "source.sft", "--verify", SECOND / "mixed.sft") == 0
    damaged = zero_some_weights(Path(shutil.copy(SECOND / "mixed.sft", tmp_path)))
    assert convert(FILES / "source.sft", "--verify", damaged) == 1
    assert "checksum is wrong" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "flags"), [("mixed.sft", ("--budget", "58kB", "--portable")), ("uniform.sft", ("--keep", "1.to_q"))]
)
def test_a_rerun_skips_a_file_of_the_second_release(tmp_path, capsys, name, flags):
    source, output = (shutil.copy(file, tmp_path) for file in (FILES / "source.sft", SECOND / name))
    assert convert(source, "-o", output, *flags) == 0
    assert "skipped" in capsys.readouterr().out
    assert convert(source, "-o", output, *flags, "--effort", "best") == 1


def test_a_rerun_replaces_a_file_of_the_first_release_only_by_force(tmp_path, capsys):
    output = Path(shutil.copy(FILES / "uniform.sft", tmp_path))
    assert convert(FILES / "source.sft", "-o", output, "--keep", "1.to_q") == 1
    assert "--force" in capsys.readouterr().err and output.read_bytes() == (FILES / "uniform.sft").read_bytes()


def test_a_calibration_file_opens_whole(tmp_path):
    recorded = Statistics(FILES / "calibration.sft")
    assert (recorded.runs, recorded.rows) == (1, {"blocks.0.to_v": 512})
    variances = recorded.hessian("blocks.0.to_v", torch.device("cpu"))[0].diagonal()
    assert relative_error(variances, torch.linspace(0.5, 2, 256) ** 2) < 0.1
    flags = ("--calibration", FILES / "calibration.sft", "--report", tmp_path / "r.json")
    assert convert(FILES / "source.sft", "-o", tmp_path / "a.safetensors", *flags) == 0
    (file,) = json.loads((tmp_path / "r.json").read_text())["files"]
    assert [row["layer"] for row in file["layers"] if row["calibrated"]] == ["blocks.0.to_v"]


def keys_and_types(value, path=""):
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else (("[]", item) for item in value)
        return {path}.union(*(keys_and_types(item, f"{path}/{key}") for key, item in items))
    return {path, f"{path}: {type(value).__name__}"}


@both_releases
def test_the_json_report_keeps_its_keys(tmp_path, release):
    flags = ("--budget", "62kB", "--rank", "--report", tmp_path / "r.json")
    assert convert(FILES / "source.sft", "-o", tmp_path / "a.safetensors", *flags) == 0
    now = json.loads((tmp_path / "r.json").read_text())
    assert now["version"] == 1 and keys_and_types(released_report(release)) <= keys_and_types(now)
    assert convert(FILES / "source.sft", "--verify", FILES / "mixed.sft", *flags[-2:]) == 0
    assert {"source", "output", "status", "errors"} <= json.loads((tmp_path / "r.json").read_text())["files"][0].keys()
    assert convert(tmp_path / "absent.sft", "--dry-run", *flags[-2:]) == 1
    assert {"source", "status", "message"} <= json.loads((tmp_path / "r.json").read_text())["files"][0].keys()


@pytest.mark.parametrize("path", sorted((FILES / "workflows").glob("*.json")), ids=lambda path: path.stem)
def test_a_saved_workflow_gives_each_input_the_value_that_it_had(path):
    needs_host()
    from comfy_w6a8.nodes.extension import NODES

    nodes = {node.define_schema().node_id: node for node in NODES}
    ours = [saved for saved in json.loads(path.read_bytes())["nodes"] if saved["type"].startswith("W6A8")]
    assert ours
    for saved in ours:
        node = nodes[saved["type"]]
        declared = node.INPUT_TYPES()
        inputs = declared["required"] | declared.get("optional", {})
        kinds = {name: kind for name, (kind, *_) in inputs.items()}
        assert {slot["name"]: slot["type"] for slot in saved["inputs"]}.items() <= kinds.items()
        assert declared["required"].keys() <= {slot["name"] for slot in saved["inputs"]}
        assert [slot["type"] for slot in saved["outputs"]] == list(node.RETURN_TYPES)[: len(saved["outputs"])]
        # The frontend hands out the saved values by position.
        widgets = [name for name, kind in kinds.items() if kind in ("COMBO", "STRING", "INT", "FLOAT", "BOOLEAN")]
        then = [slot["name"] for slot in saved["inputs"] if "widget" in slot]
        assert widgets[: len(then)] == then and len(saved["widgets_values"]) == len(then)
        for name, value in zip(then, saved["widgets_values"], strict=True):
            is_file = str(value).endswith(".safetensors")
            assert is_file or value in inputs[name][1].get("options", [value]), name
