"""What newer versions of ComfyUI do, put into this one piece by piece."""

import contextlib
import ctypes
import functools
import types

import pytest
import torch
from safetensors.torch import load_file
from support import needs_gpu, needs_host, save

needs_host()

import comfy.memory_management
import comfy.model_management
import comfy.model_patcher
import comfy.model_prefetch
import comfy.ops
import comfy.sd
from comfy_aimdo.host_buffer import HostBuffer
from comfy_aimdo.model_vbar import ModelVBAR
from comfy_aimdo.torch import get_tensor_from_raw_ptr
from host_support import denoise, encode, memory_compiler, small, stock_model

from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.loading.model_copy import rebuild
from testbed.families import FAMILIES

pytestmark = pytest.mark.usefixtures("folders")
LAYER = "diffusion_model.img_in"


def left_out(warnings):
    return {warning.split("attribute ")[1].partition(",")[0] for warning in warnings if "copy of the model" in warning}


def unallocated(kind):
    """One of dynamic VRAM's objects that owns nothing, so that it needs no GPU."""
    return object.__new__(kind)


def pinned_view():
    view = torch.frombuffer(bytearray(16), dtype=torch.uint8)
    view.untyped_storage()._comfy_hostbuf = unallocated(HostBuffer)
    return view[4:]


def copy_with(**attributes):
    """The layer that has them, and that of a copy, which must predict the same."""
    model = stock_model()
    expected, layer = denoise(model), model.get_model_object(LAYER)
    vars(layer).update(attributes)
    copy = rebuild(model, {})
    assert torch.equal(denoise(copy), expected)
    return layer, copy.get_model_object(LAYER)


def test_state_of_a_new_loader_is_left_out_of_a_copy_and_named(warnings_said):
    state = {
        "_page": (unallocated(ModelVBAR), 4096, 64),
        "page_table": {"weights": [types.SimpleNamespace(buffer=unallocated(HostBuffer))]},
        "_residency": (ctypes.c_uint32 * 2)(),
        "staged": functools.partial(print, pinned_view()),
    }
    layer, twin = copy_with(**state)
    assert not state.keys() & vars(twin).keys() and state.keys() <= vars(layer).keys()
    assert left_out(warnings_said()) == state.keys()


@needs_gpu
def test_so_is_a_view_of_its_vram(warnings_said):
    owned = torch.ones(64, dtype=torch.uint8, device="cuda")
    _, twin = copy_with(_paged=get_tensor_from_raw_ptr(owned.data_ptr(), 64, owned.device)[8:], _owned=owned)
    assert left_out(warnings_said()) == {"_paged"}
    assert torch.equal(twin._owned, owned) and twin._owned.data_ptr() != owned.data_ptr()


def test_what_other_packs_hang_on_a_module_is_copied(tmp_path, warnings_said):
    from_file = load_file(save({"up": torch.ones(2)}, tmp_path / "lora.safetensors"))
    (loop := [7]).append(loop)
    layer, twin = copy_with(
        _loop=loop, _lora=from_file, _original_forward=print, _count=7, _helper=torch.nn.Linear(2, 2)
    )
    assert twin._loop[0] == twin._count == 7 and twin._loop[1] is twin._loop is not loop
    assert twin._original_forward is print and torch.equal(twin._helper.weight, layer._helper.weight)
    assert torch.equal(twin._lora["up"], torch.ones(2)) and twin._lora["up"] is not from_file["up"]
    assert not left_out(warnings_said())


def test_an_attribute_may_name_a_module_that_is_paged(warnings_said):
    model = stock_model()
    layer, other = model.get_model_object(LAYER), model.get_model_object("diffusion_model.txt_in")
    layer._neighbours, other._v_block = [other], (unallocated(ModelVBAR), 0, 64)
    copy = rebuild(model, {})
    assert copy.get_model_object(LAYER)._neighbours == [copy.get_model_object("diffusion_model.txt_in")]
    assert not left_out(warnings_said())


@pytest.mark.parametrize("name", FAMILIES)
def test_a_copy_takes_nothing_from_a_model_that_is_its_own(name, warnings_said):
    family = FAMILIES[name]
    model = family.load(family.state())
    comfy.model_management.load_models_gpu([model])
    model.model.apply_model(**family.inputs(model))
    rebuild(model, {})
    assert not left_out(warnings_said())


@pytest.mark.slow
def test_nor_from_a_text_encoder(warnings_said):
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
