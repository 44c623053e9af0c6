"""A dense Linear of a quantized model skips ComfyUI's cast, but only where that would change nothing."""

import pytest
import torch
from support import dynamic_vram_off, needs_host
from torch.nn import functional as F

needs_host()

import comfy.ops
from family_support import packed_state

from comfy_w6a8.nodes.patches.casts import skip_needless_casts
from testbed.families import FAMILIES

pytestmark = pytest.mark.usefixtures("folders")


def test_a_dense_layer_is_cast_only_for_a_patch_or_another_dtype(monkeypatch):
    with dynamic_vram_off():
        model = FAMILIES["krea2"].load(packed_state("krea2"), dtype=torch.float32).model
    skip_needless_casts(model)
    layer, casts, stock = model.diffusion_model.first, [], comfy.ops.cast_bias_weight
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *a, **k: casts.append(1) or stock(*a, **k))
    x, weight, bias = torch.randn(3, layer.in_features), layer.weight, layer.bias

    assert torch.equal(layer(x), F.linear(x, weight, bias)) and not casts
    assert torch.equal(layer(x.double()), F.linear(x.double(), weight.double(), bias.double())) and len(casts) == 1
    layer.weight_function = [torch.neg]
    assert torch.equal(layer(x), F.linear(x, -weight, bias)) and len(casts) == 2
