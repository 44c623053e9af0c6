"""Each example of the manual is found and run, on small files of the names that it uses.

Benchmarks need a GPU or minutes, so only their flags are parsed. The files that pip and pytest name must exist.
"""

import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import pytest
from support import convert, needs_host, save, toy_model

from comfy_w6a8.nodes.cli import main
from testbed import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("web/docs/*.md"))]
RELEASED = ROOT / "tests" / "fixtures" / "released"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"(?:[A-Z0-9_]+=\S* +)*(?:(?:\S*[\\/])?python(?:\.exe)?|w6a8-quantize|pip|pytest) ")


class Command(NamedTuple):
    page: str
    program: str  # a module, or a command of its own
    arguments: tuple[str, ...]

    def __str__(self):
        return f"{self.page}: {' '.join((self.program, *self.arguments))}"


def spellings(line):
    """`a|b` stands for each of them, and `[--flag]` for a run with it and one without."""
    for spelled in dict.fromkeys(re.sub(r"\[(--[^\]]*)\]", optional, line) for optional in (r"\1", "")):
        words = [word.strip("\"'") for word in shlex.split(spelled, posix=False)]
        choices = [word.split("|") if re.fullmatch(r"[\w-]+(\|[\w-]+)+", word) else [word] for word in words]
        yield from itertools.product(*choices)


def command_of(page, words):
    program, *rest = itertools.dropwhile(lambda word: re.match(r"[A-Z0-9_]+=", word), words)
    if PureWindowsPath(program).stem == "python":
        program, *rest = rest[1:] if rest[0] == "-m" else rest
    if program == "w6a8-quantize" or PureWindowsPath(program).parts[-2:] == ("nodes", "quantize.py"):
        program = "nodes.quantize"
    return Command(page, program, tuple(rest))


def commands_in(page, text):
    blocks = [body for language, body in FENCED.findall(text) if language != "python"]
    lines = [line for body in blocks for line in body.replace("\\\n", " ").splitlines()]
    lines += [" ".join(span.replace(r"\|", "|").split()) for span in re.findall("`([^`]+)`", FENCED.sub("", text))]
    parts = (part.partition(" #")[0].strip() for line in lines for part in line.split("&&"))
    return [command_of(page, words) for part in parts if COMMAND.match(part) for words in spellings(part)]


TEXTS = {page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8") for page in PAGES}
COMMANDS = list(dict.fromkeys(command for page, text in TEXTS.items() for command in commands_in(page, text)))
PROGRAMS = [(page, body) for page, text in TEXTS.items() for kind, body in FENCED.findall(text) if kind == "python"]
CONVERSIONS = [command for command in COMMANDS if command.program == "nodes.quantize" and command.arguments]
BENCHMARKS = [command for command in COMMANDS if command.program.startswith("benchmarks.")]


def test_examples_are_found_however_they_are_written():
    page = (
        "Run `A=1 python -m benchmarks.x a|b\n[--fast]`, not `--keep x`.\n\n```sh\n"
        "pip install . && w6a8-quantize 'a b' \\\n  -o c  # why\nits output\n"
        "py\\python.exe pack\\nodes\\quantize.py d\n```\n```python\npip = 1\n```\n"
    )
    assert [command[1:] for command in commands_in("page", page)] == [
        ("pip", ("install", ".")),
        ("nodes.quantize", ("a b", "-o", "c")),
        ("nodes.quantize", ("d",)),
        *(("benchmarks.x", words) for words in (("a", "--fast"), ("b", "--fast"), ("a",), ("b",))),
    ]
    assert CONVERSIONS and BENCHMARKS and PROGRAMS


def write_gguf(path, state):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "wan")
    for name, tensor in state.items():
        writer.add_tensor(name, tensor.float().numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def write_model(path, flags):
    """One that suits the flags."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if flags.calibration:
        shutil.copy(RELEASED / "source.sft", path)
    elif flags.calibrate:
        needs_host()
        from host_support import small

        save(small("flux"), path)
    elif path.suffix == ".gguf":
        write_gguf(path, toy_model())
    else:
        save(toy_model(blocks=4), path)


def provide(source, flags, hub):
    """A file, a folder, or a repository in the hub's cache."""
    if repository := re.fullmatch(r"([\w-]+)/([\w.-]+)(?<!\.safetensors)(?:/(.+))?", source):
        folder, inner = hub / f"models--{repository[1]}--{repository[2]}", Path(repository[3] or "")
        write_model(folder / "snapshots" / "0" / (inner if inner.suffix else inner / "model.safetensors"), flags)
        (folder / "refs").mkdir()
        (folder / "refs" / "main").write_text("0")
    else:
        write_model(Path(source) if Path(source).suffix else Path(source, "toy.safetensors"), flags)


@pytest.mark.parametrize("command", CONVERSIONS, ids=str)
def test_the_converter(command, tmp_path, monkeypatch, capsys):
    flags = main._parser().parse_intermixed_args(command.arguments)
    if flags.benchmark:
        pytest.skip("it takes a minute, and tests/nodes/cli/test_benchmark.py runs it")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    sources = flags.sources or ["original.safetensors"] * bool(flags.verify)
    for source in sources:
        provide(source, flags, tmp_path / "hub")
    for file in flags.calibration:
        file.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(RELEASED / "calibration.sft", file)
    if flags.verify:
        assert convert(*sources, "-o", flags.verify, *["--sizes", flags.sizes] * bool(flags.sizes)) == 0
    capsys.readouterr()

    assert convert(*command.arguments) == 0
    assert capsys.readouterr().out
    if flags.output and not flags.dry_run:
        assert convert("--verify", flags.output) == 0
    assert flags.report is None or flags.report.stat().st_size


@pytest.mark.parametrize(("page", "code"), PROGRAMS, ids=[page for page, _ in PROGRAMS])
def test_python(page, code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(textwrap.dedent(code), page, "exec"), {})


@pytest.mark.parametrize("command", [one for one in COMMANDS if one not in CONVERSIONS + BENCHMARKS], ids=str)
def test_any_other_command_is_known_and_names_files_that_exist(command):
    assert command.program in ("pip", "pytest", "nodes.quantize")
    named = [word.partition("::")[0] for word in command.arguments if re.match(r"tests\b|.*\.txt$", word)]
    assert [name for name in named if not (ROOT / name).exists()] == []


PARSE_ONLY = """
import argparse, importlib.util, json, pathlib, runpy, sys

class Parsed(BaseException):
    pass

def parse_args(parser, *arguments, parse=argparse.ArgumentParser.parse_args):
    flags = parse(parser, *arguments)
    if sys._getframe(1).f_globals["__name__"] == "__main__":
        raise Parsed
    return flags

argparse.ArgumentParser.parse_args = parse_args
for module, *arguments in json.loads(sys.argv[1]):
    sys.argv, spec = [module, *arguments], importlib.util.find_spec(module)
    if spec.submodule_search_locations or "parse_args" in pathlib.Path(spec.origin).read_text(encoding="utf-8"):
        try:
            runpy.run_module(module, run_name="__main__")
        except Parsed:
            print(module)
    elif not arguments and callable(runpy.run_module(module)["main"]):
        print(module)
"""


@pytest.mark.slow
def test_benchmarks_take_the_flags_that_the_manual_gives_them():
    needs_host()
    runs = list(dict.fromkeys((command.program, *command.arguments) for command in BENCHMARKS))
    done = subprocess.run(
        [sys.executable, "-c", PARSE_ONLY, json.dumps(runs)], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stdout.splitlines() if line.startswith("benchmarks.")] == [run[0] for run in runs]


def test_the_page_of_the_command_line_lists_its_flags_and_no_other():
    rows = re.findall(r"^\| (`-.*?) \| ", TEXTS["docs/command-line.md"], re.MULTILINE)
    flags = {flag for action in main._parser()._actions for flag in action.option_strings}
    assert set(re.findall(r"`(-[\w-]+)", " ".join(rows))) == flags - {"-h", "--help", "--out"}
