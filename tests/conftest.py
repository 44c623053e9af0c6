import os
import sys

import testbed  # noqa: F401  (before torch, whose allocator it chooses)

# isort: split
import pytest
import torch
from hypothesis import settings

# Fixtures import the rest themselves, so that comfy-kitchen loads in ComfyUI's order: after dynamic VRAM is set up.
from testbed import ballast, comfyui

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # Here, so that test modules may import ComfyUI at their top once `support.needs_host()` has passed.
    if comfyui.find():
        try:
            comfyui.start(dynamic_vram=os.environ.get("W6A8_TEST_DYNAMIC_VRAM") != "0")
        except ImportError as error:
            if os.environ.get("CI"):
                raise
            comfyui.MISSING = f"ComfyUI's requirements are not installed ({error})"


def pytest_report_header():
    if torch.cuda.is_available():
        dynamic = getattr(sys.modules.get("comfy.memory_management"), "aimdo_enabled", False)
        return f"allocator: {torch.cuda.get_allocator_backend()}, dynamic VRAM: {'on' if dynamic else 'off'}"


def pytest_runtest_setup():
    # Before each test, because every kernel and library that the earlier ones loaded stays on the card.
    if gigabytes := os.environ.get("W6A8_TEST_FREE_GB"):
        ballast.leave_free(float(gigabytes) * 1e9)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _backend_is_as_the_run_asked():
    """A test that left another in force would change what all later ones check."""
    from comfy_w6a8.kernels import dispatch

    assert dispatch.forced() == os.environ.get("COMFY_W6A8_BACKEND", "").strip().lower()


@pytest.fixture(autouse=True)
def _small_blocks_are_traced(monkeypatch):
    """On a GPU the tests' models have too little work for that."""
    if torch.cuda.is_available() and "comfy.ops" in sys.modules:
        monkeypatch.setattr("comfy_w6a8.nodes.patches.tracing.worth.LEAST_SECONDS", 0)


@pytest.fixture
def without_dynamic_vram():
    from support import dynamic_vram_off

    with dynamic_vram_off():
        yield


@pytest.fixture
def unforced(monkeypatch):
    """Lets the pack choose its kernels on every thread, also in a run with COMFY_W6A8_BACKEND set."""
    from comfy_w6a8.kernels import dispatch

    with dispatch.use_backend(""):  # first, so that it puts back the run's own choice
        monkeypatch.setattr(dispatch._Thread, "forced", "")
        yield


@pytest.fixture
def folders(tmp_path, monkeypatch):
    """Points ComfyUI's model and output folders at an empty one, and runs the test as ComfyUI runs nodes."""
    import comfy.model_management
    import folder_paths

    outputs = {
        "diffusion_models": "diffusion_models",
        "text_encoders": "clip",
        "checkpoints": "checkpoints",
        "loras": "loras",
    }
    for kind, output in outputs.items():
        (tmp_path / kind).mkdir()
        places = [str(tmp_path / kind), str(tmp_path / "output" / output)]
        monkeypatch.setitem(folder_paths.folder_names_and_paths, kind, (places, folder_paths.supported_pt_extensions))
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    monkeypatch.setenv(
        "COMFY_W6A8_LOAD_CACHE", str(tmp_path / "w6a8_cache") if "COMFY_W6A8_CACHE" in os.environ else ""
    )
    for name in ("_LEFT_FREE", "_LEFT_SHARE"):  # so that the load cache works on a drive that is nearly full
        monkeypatch.setattr(f"comfy_w6a8.ops.convert.load_cache.{name}", 0)
    with torch.inference_mode():
        yield tmp_path
        comfy.model_management.unload_all_models()


@pytest.fixture
def warnings_said(caplog):
    """Returns the pack's warnings since the test began, as if none had been said before."""
    from comfy_w6a8.kernels.log import log_once

    log_once.cache_clear()
    return lambda: [r.getMessage() for r in caplog.records if r.name == "comfy_w6a8" and r.levelname == "WARNING"]
