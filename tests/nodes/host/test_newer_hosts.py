"""What newer versions of ComfyUI do, put into this one piece by piece."""

import contextlib
import importlib
import sys
import types

import pytest
import torch
from support import needs_host

needs_host()

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import comfy.sd
from host_support import denoise, encode, memory_compiler, run, small, stock_model

from benchmarks.families import FAMILIES
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.host import compat, load_state
from comfy_w6a8.nodes.host.model_copy import rebuild

pytestmark = pytest.mark.usefixtures("folders")
LAYER = "diffusion_model.img_in"


@pytest.fixture
def version(monkeypatch):
    return lambda number: monkeypatch.setitem(sys.modules, "comfyui_version", types.SimpleNamespace(__version__=number))


def left_out(warnings):
    return {warning.split("attribute ")[1].partition(",")[0] for warning in warnings if "copy of the model" in warning}


def test_state_that_a_new_loader_sets_is_left_out_of_a_copy_and_named(tmp_path, monkeypatch, warnings_said):
    (tmp_path / "new_loader.py").write_text(
        'def load(model, m):\n    m._page = 7\n    setattr(m, "page_table", [1])\n    model.paged = False\n'
    )
    monkeypatch.setattr(comfy, "__path__", [*comfy.__path__, str(tmp_path)])
    monkeypatch.setattr(load_state, "_LOADING_CODE", (*load_state._LOADING_CODE, "new_loader"))
    model = stock_model()
    expected, layer = denoise(model), model.get_model_object(LAYER)
    importlib.import_module("comfy.new_loader").load(model.model, layer)
    layer._of_another_pack = [2]

    copy = rebuild(model, {})
    twin = copy.get_model_object(LAYER)
    assert not hasattr(twin, "_page") and not hasattr(twin, "page_table")
    assert twin._of_another_pack == [2] and copy.model.paged is False
    assert left_out(warnings_said()) == {"_page", "page_table"}
    assert layer._page == 7 and torch.equal(denoise(copy), expected)


@pytest.mark.parametrize(("number", "is_copied"), [("0.42.3", True), ("0.43.0", False), ("1.0.0", False)])
def test_an_unread_host_gets_no_private_attribute_of_unknown_origin(number, is_copied, version, warnings_said):
    version(number)
    model = stock_model()
    layer = model.get_model_object(LAYER)
    layer._residency, layer._original_forward = {"page": 7}, print
    twin = run(W6A8QuantizeModel, model=model).get_model_object(LAYER)
    assert hasattr(twin, "_residency") == is_copied and twin._original_forward is print
    assert left_out(warnings_said()) == (set() if is_copied else {"_residency"})


@pytest.mark.parametrize("name", FAMILIES)
def test_an_unread_host_takes_nothing_from_a_model_that_is_its_own(name, version, warnings_said):
    version("1.0.0")
    family = FAMILIES[name]
    model = family.load(family.state())
    comfy.model_management.load_models_gpu([model])
    model.model.apply_model(**family.inputs(model))
    rebuild(model, {})
    assert not left_out(warnings_said())


@pytest.mark.slow
def test_nor_from_a_text_encoder(version, warnings_said):
    version("1.0.0")
    clip = comfy.sd.load_text_encoder_state_dicts([small("t5")], model_options=compat.text_encoder_options())
    expected = encode(clip)
    assert torch.equal(encode(rebuild(clip, {})), expected) and not left_out(warnings_said())


def test_an_inner_pause_of_the_memory_compiler_does_not_end_the_outer(monkeypatch):
    graph = memory_compiler(monkeypatch)
    for _ in range(2):
        with contextlib.suppress(KeyError), compat.outliving_the_block():
            with compat.outliving_the_block():
                pass
            assert graph.paused
            raise KeyError
        assert not graph.paused
