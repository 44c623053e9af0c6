"""Imports only go down, and what users depend on stays put."""

import ast
import re
import subprocess
import sys
import zipfile

import pytest

from comfy_w6a8.nodes.host import version_check
from comfy_w6a8.nodes.patch_switches import PATCHES
from comfy_w6a8.ops.formats import FORMATS
from testbed import ROOT

FLOORS = ["kernels", "ops", "nodes"]
# A folder imports only those before it.
FOLDERS = {
    "ops": [
        "quantize",
        "formats",
        "families",
        "files",
        "tensor",
        "sources",
        "calibration",
        "planning",
        "reports",
        "convert",
    ],
    "nodes": [
        "host",
        "lora",
        "layers",
        "patches",
        "loading",
        "compare",
        "calibration",
        "inspection",
        "cli",
        "definitions",
    ],
}
ENTRY_POINTS = ("ops/__init__.py", "nodes/extension.py", "nodes/quantize.py")
COMFYUI = {
    "comfy",
    "comfy_api",
    "comfy_extras",
    "comfy_execution",
    "comfy_aimdo",
    "folder_paths",
    "execution",
    "server",
    "nodes",
}


def imports(path):
    """Absolute names, with the pack's root as "comfy_w6a8"."""
    package = ["comfy_w6a8", *path.relative_to(ROOT).parent.parts]
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((alias.name.split("."), False) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            module = node.module.split(".") if node.module else []
            yield from (([*base, *module, alias.name], bool(node.level)) for alias in node.names)


@pytest.mark.parametrize("floor", FLOORS)
def test_imports_only_go_down(floor):
    allowed, seen = FLOORS[: FLOORS.index(floor) + 1], 0
    for path in (ROOT / floor).rglob("*.py"):
        for name, relative in imports(path):
            seen += relative
            if relative:
                assert name[1] in allowed, f"{path} imports {'.'.join(name)}"
            else:
                assert name[0] not in {"kernels", "ops", "comfy_w6a8", "benchmarks", "testbed"}, (
                    f"{path} must import {name} relatively"
                )
                assert floor == "nodes" or name[0] not in COMFYUI, f"{path} imports ComfyUI"
    assert seen


def place(floor, parts):
    """Of a module in its floor's order. The floor's own modules, which are in no folder, are below all."""
    return FOLDERS[floor].index(parts[0]) if parts[0] in FOLDERS[floor] else -1


@pytest.mark.parametrize("floor", FOLDERS)
def test_no_two_folders_import_each_other(floor):
    assert {path.parent.name for path in (ROOT / floor).glob("*/__init__.py")} == set(FOLDERS[floor])
    upward = [
        f"{path.relative_to(ROOT)} imports {'.'.join(name)}"
        for path in (ROOT / floor).rglob("*.py")
        if path.relative_to(ROOT).as_posix() not in ENTRY_POINTS
        for name, relative in imports(path)
        if relative and name[1] == floor and place(floor, name[2:]) > place(floor, path.relative_to(ROOT / floor).parts)
    ]
    assert not upward


def test_only_a_format_knows_its_name():
    names = "|".join(FORMATS)
    others = (path for floor in FLOORS for path in (ROOT / floor).rglob("*.py") if path.parent.name != "formats")
    assert not [path for path in others if re.search(f'"({names})"', path.read_text(encoding="utf-8"))]


def test_no_module_of_nodes_hides_the_standard_library():
    # Run by its path, nodes/quantize.py has its own folder first on sys.path.
    assert not {path.stem for path in (ROOT / "nodes").glob("*.py")} & sys.stdlib_module_names


def test_installing_names_no_version_of_what_the_host_has():
    lines = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert "torch" in lines
    assert all(re.fullmatch(r"[\w-]+", line) for line in lines)


@pytest.mark.parametrize(
    ("host", "kitchen", "culprit"),
    [
        ("0.33.0", "0.2.31", None),
        ("1.0.0", "0.3.0", None),
        ("0.4.0", "0.2.44", "needs ComfyUI 0.33 or later and found 0.4.0"),
        ("0.38.0", "0.2.9", "needs comfy-kitchen 0.2.31"),
        ("0.38.0", "none", "found none"),
    ],
)
def test_a_host_that_is_too_old(host, kitchen, culprit):
    complaint = version_check.complaint({"ComfyUI": host, "comfy-kitchen": kitchen})
    assert complaint is None if culprit is None else culprit in complaint


@pytest.mark.parametrize(("torch", "is_refused"), [("2.6.0+cu124", True), ("2.7.0a0+git3f", False), ("2.10.0", False)])
def test_a_torch_that_is_too_old(torch, is_refused, monkeypatch):
    monkeypatch.setattr(version_check, "installed", {"torch": torch}.get)
    complaint = version_check.complaint({"ComfyUI": "0.33.0", "comfy-kitchen": "0.2.31"})
    expected = f"comfy-w6a8 needs torch 2.7 or later and found {torch}, so it is not loaded. Install a newer torch."
    assert complaint == (expected if is_refused else None)


def test_links_in_the_manual_lead_somewhere():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")]
    for page in pages:
        for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                headings = re.findall(r"^#+ (.+)", path.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], (page, anchor)
    assert all(f"docs/{page.name}" in pages[0].read_text(encoding="utf-8") for page in pages[2:])


def test_the_manual_has_a_row_for_each_patch_and_each_setting():
    host, settings = ((ROOT / "docs" / page).read_text(encoding="utf-8") for page in ("host.md", "troubleshooting.md"))
    assert set(re.findall(r"^\| `([a-z_]+)` \|", host.partition("## Fused blocks")[0], re.MULTILINE)) == set(PATCHES)
    source = "".join(path.read_text(encoding="utf-8") for floor in FLOORS for path in (ROOT / floor).rglob("*.py"))
    assert set(re.findall(r"^\| `(COMFY_W6A8_\w+)`", settings, re.MULTILINE)) == set(
        re.findall(r"COMFY_W6A8_\w+", source)
    )


@pytest.mark.slow
def test_the_wheel_has_every_source_and_a_command(tmp_path):
    shipped = ["__init__.py", *(f"{folder}/**/*" for folder in (*FLOORS, "web", "example_workflows"))]
    files = {
        p.relative_to(ROOT) for pattern in shipped for p in ROOT.glob(pattern) if p.is_file() and p.suffix != ".pyc"
    }
    for file in (
        *files,
        "pyproject.toml",
        "setup.py",
        "requirements.txt",
        "README.md",
        "LICENSE",
    ):  # a build litters its folder
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes((ROOT / file).read_bytes())
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "."], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = set(wheel.namelist())
        assert {name for name in names if ".dist-info/" not in name} == {f"comfy_w6a8/{f.as_posix()}" for f in files}
        assert b"w6a8-quantize" in wheel.read(next(name for name in names if name.endswith("entry_points.txt")))
