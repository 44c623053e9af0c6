"""All that the first release (commit 7775333) offered keeps working, and the files that it wrote still open.

Nothing here may be removed or reordered. Optional things may be added at the end. Nodes are pinned in
nodes/definitions/test_interface.py.
"""

import inspect
import json
import os
import shutil
import subprocess
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file
from support import convert, needs_host

from comfy_w6a8 import kernels, ops
from comfy_w6a8.nodes.cli import main
from comfy_w6a8.ops.calibration.stats_file import Statistics
from comfy_w6a8.ops.convert.verify import verify
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.reports import report_file
from comfy_w6a8.ops.sources import open_source
from testbed import ROOT
from testbed.metrics import relative_error

FILES = ROOT / "tests" / "fixtures" / "released"

SIGNATURES = {
    "ops.W6A8Error": "problem remedy *file=None *layer=None",
    "ops.W6A8Layout.quantize": "tensor group_size=16 convrot_groupsize=None effort='auto' stochastic_rounding=0",
    "ops.W6A8Layout.dequantize": "qdata params",
    "ops.W6A8Layout.state_dict_tensors": "qdata params",
    "ops.W6A8Layout.requantize_kwargs": "qtensor",
    "ops.W6A8Layout.bits": "qtensor",
    "ops.W6A8Layout.linear_input_act": (
        "weight x bias=None input_act=None input_act_weight=None input_act_eps=0.0 residual=None residual_scale=None"
    ),
    "ops.quantize_weight": "weight group_size=16 effort='auto'",
    "kernels.Fusion": "act=None act_weight=None eps=0.0 residual=None residual_scale=None down=None up=None lead=None",
    "kernels.Packed": "codes group_scales row_scales group_size rotation",
    "kernels.dequantize": "weight dtype=torch.float32",
    "kernels.fit_groups": "rotated row_scales group_size emit=False dither=None",
    "kernels.head_norm": "x weight eps",
    "kernels.linear": "x weight bias=None fusion=None tally=None",
    "kernels.use_backend": "name",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_library_names_take_the_same_arguments(name):
    package, exported, *method = name.split(".")
    module = {"ops": ops, "kernels": kernels}[package]
    assert exported in module.__all__
    target = getattr(getattr(module, exported), *method) if method else getattr(module, exported)
    parameters = [p for p in inspect.signature(target).parameters.values() if p.kind != p.VAR_KEYWORD]
    spelled = [
        "*" * (p.kind == p.KEYWORD_ONLY) + p.name + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    ]
    released = SIGNATURES[name].split()
    positional = [word for word in released if not word.startswith("*")]
    assert spelled[: len(positional)] == positional and set(released) <= set(spelled)
    assert all("=" in word for word in spelled if word not in released)


def test_library_results_have_the_same_fields():
    error = ops.W6A8Error("a", "b", file="c", layer="d")
    assert isinstance(error, ValueError) and (error.problem, error.remedy, error.file, error.layer) == tuple("abcd")
    assert kernels.fit_groups(torch.randn(2, 64), torch.ones(1, 2), 16)._fields[:3] == ("sums", "codes", "group_scales")
    assert "calls" in kernels.__all__ and isinstance(kernels.calls, Counter)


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
    assert project["dependencies"] == required and {"gguf", "vllm"} <= project["optional-dependencies"].keys()


def test_kernel_names(monkeypatch):
    from comfy_w6a8.kernels import cuda, dispatch
    from comfy_w6a8.kernels.cuda import programs
    from comfy_w6a8.kernels.types import DispatchKey

    assert {"cuda", "triton", "kitchen", "eager"} <= set(dispatch.BACKENDS)
    monkeypatch.setattr(programs, "architecture", lambda device: 90)
    monkeypatch.setattr(programs, "compile_ahead", lambda *build: None)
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


def released_report():
    return json.loads((FILES / "report.json").read_text())


def test_a_checkpoint_of_mixed_formats_opens_whole():
    source, (then,) = open_source(FILES / "mixed.sft"), released_report()["files"]
    rows = {row["layer"]: row for row in then["layers"] if row["quantized"]}
    assert {layer: stored.format.name for layer, stored in source.stored.items()} == {
        layer: row["format"] for layer, row in rows.items()
    }
    assert len({row["format"] for row in rows.values()}) == 3
    assert source.native and source.metadata["config"] == '{"a": 1}'
    assert source.tensors.keys() == load_file(FILES / "mixed.sft").keys()
    assert not make_plan(source, Options()).conversions()
    errors = verify(FILES / "mixed.sft", FILES / "source.sft").errors
    assert errors == pytest.approx({layer: row["error"] for layer, row in rows.items()}, rel=0.04)


@pytest.mark.parametrize(
    ("name", "flags"), [("mixed.sft", ("--budget", "58kB", "--portable")), ("uniform.sft", ("--keep", "1.to_q"))]
)
def test_a_rerun_skips_a_file_of_the_first_release(tmp_path, capsys, name, flags):
    source, output = (shutil.copy(FILES / file, tmp_path) for file in ("source.sft", name))
    os.utime(source, (1_700_000_000, 1_700_000_000))
    assert convert(source, "-o", output, *flags) == 0
    assert "skipped" in capsys.readouterr().out
    assert convert(source, "-o", output, *flags, "--effort", "best") == 1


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


def test_the_json_report_keeps_its_keys(tmp_path):
    flags = ("--budget", "62kB", "--rank", "--report", tmp_path / "r.json")
    assert convert(FILES / "source.sft", "-o", tmp_path / "a.safetensors", *flags) == 0
    now = json.loads((tmp_path / "r.json").read_text())
    assert now["version"] == 1 and keys_and_types(released_report()) <= keys_and_types(now)
    assert convert(FILES / "source.sft", "--verify", FILES / "mixed.sft", *flags[-2:]) == 0
    assert {"source", "output", "status", "errors"} <= json.loads((tmp_path / "r.json").read_text())["files"][0].keys()
    assert convert(tmp_path / "absent.sft", "--dry-run", *flags[-2:]) == 1
    assert {"source", "status", "message"} <= json.loads((tmp_path / "r.json").read_text())["files"][0].keys()


def test_a_report_of_the_first_release_still_makes_a_page(tmp_path):
    report_file.write(tmp_path / "r.html", released_report()["files"])
    assert "blocks.1.to_v" in (tmp_path / "r.html").read_text(encoding="utf-8")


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
