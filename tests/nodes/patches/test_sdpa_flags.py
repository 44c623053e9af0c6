"""The quick context sets what torch's sets, and ComfyUI has it only during a pass of the pack's models."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import needs_host
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

needs_host()

import comfy.ops
from host_support import sample, stock_model

from comfy_w6a8.nodes.patch_switches import SWITCH
from comfy_w6a8.nodes.patches.attention import CHOICES, choose_attention
from comfy_w6a8.nodes.patches.sdpa_flags import quick_sdpa_kernel

pytestmark = pytest.mark.usefixtures("folders")

ENABLED = {
    SDPBackend.FLASH_ATTENTION: cuda.flash_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: cuda.cudnn_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: cuda.math_sdp_enabled,
}
BACKENDS = st.lists(st.sampled_from(list(ENABLED)), min_size=1, unique=True)


def in_their_order():
    order = dict.fromkeys(map(SDPBackend, torch._C._get_sdp_priority_order()))  # torch 2.7 lists some twice
    return [kind for kind in order if kind in ENABLED and ENABLED[kind]()]


@given(BACKENDS, BACKENDS, st.booleans())
def test_it_has_the_effect_of_torchs_and_leaves_none_after_an_error(outer, inner, set_priority):
    with sdpa_kernel(inner if set_priority else outer, set_priority=True), sdpa_kernel(inner):
        expected = in_their_order()
    with sdpa_kernel(outer, set_priority=True):
        with pytest.raises(ZeroDivisionError), quick_sdpa_kernel(inner, set_priority):
            got = in_their_order()
            raise ZeroDivisionError
        assert got == expected and in_their_order() == outer


@pytest.mark.parametrize("choice", CHOICES)
def test_comfyui_has_it_only_in_the_passes_of_a_model_of_the_pack(choice, monkeypatch):
    def contexts_in(model):
        seen = set()
        with model.model.diffusion_model.register_forward_pre_hook(lambda *_: seen.add(comfy.ops.sdpa_kernel)):
            sample(model)
        return seen

    monkeypatch.setattr(comfy.ops, "sdpa_kernel", sdpa_kernel, raising=False)  # as it has with CUDA
    stock = stock_model()
    choose_attention(ours := stock.clone(), choice)
    assert contexts_in(ours) == {quick_sdpa_kernel} and contexts_in(stock) == {sdpa_kernel}

    monkeypatch.setenv(SWITCH, "sdpa_flags")
    assert contexts_in(ours) == {sdpa_kernel}


def test_a_compiled_function_stays_one_graph():
    def attend(q):
        with quick_sdpa_kernel([SDPBackend.MATH], set_priority=True):
            return torch.nn.functional.scaled_dot_product_attention(q, q, q)

    q = torch.randn(1, 2, 5, 8)
    assert torch.equal(torch.compile(attend, backend="eager", fullgraph=True)(q), attend(q))
