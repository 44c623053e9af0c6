"""What the Comfy Registry gets: the files that git tracks, less those in .comfyignore."""

import re
import shutil
import subprocess
import sys
from urllib.parse import quote

import pytest
from live_server import serve
from support import needs_host, save
from template_support import TEMPLATES, as_prompt, model_files

from testbed import ROOT

needs_host()
if not (ROOT / ".git").exists():
    pytest.skip("needs a git checkout", allow_module_level=True)

from host_support import small

from comfy_w6a8.nodes.extension import NODES


def tracked(*flags):
    listed = subprocess.run(["git", "ls-files", "-z", *flags], cwd=ROOT, capture_output=True, check=True).stdout
    return set(listed.decode().split("\0")[:-1])


PUBLISHED = sorted(tracked() - tracked("--cached", "--ignored", "--exclude-from=.comfyignore") - tracked("--deleted"))
# The Registry's standards forbid running text as code, installing packages, and code that cannot be read.
FORBIDDEN = {
    "text run as code": r"(?<![.\w])(eval|exec|__import__|new Function)\(",
    "another process": r"\bsubprocess\b|\bos\.(system|popen|spawn|exec|startfile)",
    "an installer": r"\b(import|from) (pip|ensurepip)\b",
    "hidden code": r"\bmarshal\b|b(16|32|64|85)decode|\batob\(|\bpickle\.loads?\(|^.{400,}$",
}


def test_the_product_is_published_and_nothing_of_its_development():
    top = {name.partition("/")[0] for name in PUBLISHED}
    assert top == {
        *("kernels", "ops", "nodes", "web", "example_workflows", "docs"),
        *("__init__.py", "pyproject.toml", "setup.py", "requirements.txt", "README.md", "CHANGELOG.md", "LICENSE"),
    }
    assert not [
        name for name in PUBLISHED if not re.search(r"LICENSE$|\.(py|cuh?|js|css|json|md|txt|toml|svg|png|jpg)$", name)
    ]


@pytest.mark.parametrize("what", FORBIDDEN)
def test_no_published_code_breaks_the_registrys_standards(what):
    sources = {name: (ROOT / name).read_text(encoding="utf-8") for name in PUBLISHED if name.endswith((".py", ".js"))}
    assert len(sources) > 100
    assert not [name for name, text in sources.items() if re.search(FORBIDDEN[what], text, re.MULTILINE)]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has the published files alone, and an empty file under each name that a template loads."""
    base = tmp_path_factory.mktemp("comfyui")
    for name in PUBLISHED:
        (base / "pack" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, base / "pack" / name)
    named = [f"{file['directory']}/{file['name']}" for workflow in TEMPLATES.values() for file in model_files(workflow)]
    for name in (*named, "diffusion_models/flux1-dev_w6a8_00001_.safetensors"):
        (base / "models" / name).parent.mkdir(parents=True, exist_ok=True)
        (base / "models" / name).touch()
    with serve(base, pack=base / "pack") as running:
        yield running


@pytest.mark.slow
def test_the_published_files_alone_load_and_convert(server):
    assert {node.define_schema().node_id for node in NODES} <= server.request("/object_info").keys()
    assert sorted(server.request("/workflow_templates")["comfy-w6a8"]) == sorted(TEMPLATES)
    assert "/extensions/comfy-w6a8/w6a8.js" in server.request("/extensions")

    save(small("flux"), server.base / "models" / "diffusion_models" / "a.safetensors")
    outputs = server.run(
        model=("W6A8ModelLoader", {"unet_name": "a.safetensors"}),
        save=("W6A8Save", {"model": ["model", 0], "filename_prefix": "mine"}),
    )
    (saved,) = outputs["save"]["text"]
    command = [sys.executable, server.base / "pack" / "nodes" / "quantize.py", "--verify", saved]
    subprocess.run(command, cwd=server.base / "output", check=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_the_server_accepts_a_template(server, name):
    """ComfyUI checks its nodes, links, files, choices and ranges. The run then ends at the first empty file."""
    workflow = server.request(f"/api/workflow_templates/comfy-w6a8/{quote(name)}.json")
    prompt = as_prompt(workflow, server.request("/object_info"))
    assert server.request("/prompt", {"prompt": prompt})["node_errors"] == {}
