"""The templates as files. test_published.py gives them to a server, and the browser tests open and run them."""

import itertools
import json
import re
from importlib.resources import files

import pytest
from PIL import Image
from template_support import TEMPLATES, model_files

from testbed import ROOT

TITLE_HEIGHT = 30
each_template = pytest.mark.parametrize("name", TEMPLATES)


def box(node):
    (x, y), (width, height) = node["pos"], node["size"]
    return x, y - TITLE_HEIGHT, x + width, y + (0 if node["flags"].get("collapsed") else height)


@each_template
def test_no_two_nodes_overlap(name):
    for a, b in itertools.combinations(TEMPLATES[name]["nodes"], 2):
        (left, top, right, bottom), other = box(a), box(b)
        assert right <= other[0] or bottom <= other[1] or left >= other[2] or top >= other[3], (a["id"], b["id"])


def test_each_template_has_a_thumbnail_and_a_place_in_the_manual():
    thumbnails = {path.stem: Image.open(path).size for path in (ROOT / "example_workflows").glob("*.jpg")}
    assert thumbnails == dict.fromkeys(TEMPLATES, (400, 400))
    manual = (ROOT / "docs" / "nodes.md").read_text(encoding="utf-8")
    assert not [name for name in TEMPLATES if f"| {name} |" not in manual]


@each_template
def test_each_file_that_a_template_loads_can_be_downloaded(name):
    (note,) = (node["widgets_values"][0] for node in TEMPLATES[name]["nodes"] if node["type"] == "MarkdownNote")
    for node in TEMPLATES[name]["nodes"]:
        loaded = {value for value in node["widgets_values"] if re.fullmatch(r"[^\s/]+\.safetensors", str(value))}
        assert loaded == {file["name"] for file in node["properties"].get("models", ())}
    assert set(re.findall(r"https://[^)]+", note)) == {file["url"] for file in model_files(TEMPLATES[name])}


def test_each_link_and_folder_is_that_of_an_official_template():
    official = files(pytest.importorskip("comfyui_workflow_templates_json")) / "templates"
    unknown = {file["url"]: file for workflow in TEMPLATES.values() for file in model_files(workflow)}
    assert unknown

    def strike(found):
        if (file := unknown.get(str(found.get("url")))) and file.items() <= found.items():
            del unknown[file["url"]]
        return found

    for path in official.iterdir():
        if path.name.startswith(("image_", "video_", "flux_")) and path.name.endswith(".json"):
            json.loads(path.read_bytes(), object_hook=strike)
    assert not unknown
