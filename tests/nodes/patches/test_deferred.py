"""Activations that wait for the kernel of the next layer."""

import pytest
import torch
from support import DEVICE, needs_host, relative_error
from torch.nn import functional

needs_host()

import comfy.sd
from host_support import denoise, run, six_bit_layers, stock_model

from benchmarks.random_models import flux_module, randomise
from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Fusion
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.patches.activations import DeferredActivation, defer_activations
from comfy_w6a8.ops.calibration.recorder import Recorder
from comfy_w6a8.ops.tensor.deferred import Deferred

pytestmark = pytest.mark.usefixtures("folders")

FLUX_2 = {
    "mlp_silu_act": True, "mlp_ratio": 3.0, "axes_dim": [32] * 4, "patch_size": 1, "global_modulation": True,
    "ops_bias": False, "qkv_bias": False, "in_channels": 128, "out_channels": 128,
}  # fmt: skip
USES = {
    "cat after": lambda y, lead: torch.cat((lead, y), 2),
    "cat after, by keyword": lambda y, lead: torch.cat([lead, y], dim=-1),
    "cat before": lambda y, lead: torch.cat((y, lead), 2),
    "cat of rows": lambda y, lead: torch.cat((lead, y), 1),
    "cat twice": lambda y, lead: torch.cat((lead, torch.cat((lead, y), 2)), 2),
    "cat of odd columns": lambda y, lead: torch.cat((lead[..., :5], y), 2),
    "cat of another type": lambda y, lead: torch.cat((lead.double(), y), 2),
    "operator": lambda y, lead: lead * y,
    "slice": lambda y, lead: y[:, 1:],
    "shape": lambda y, lead: torch.tensor(y.shape),
    "in place": lambda y, lead: (y.mul_(2), torch.cat((lead, y), 2))[1],
    "assignment": lambda y, lead: (lead.__setitem__(slice(None), y), lead)[1],
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_other_code_sees_the_activated_tensor(use):
    x, lead = torch.randn(2, 2, 3, 32)
    expected = use(functional.gelu(x, approximate="tanh"), lead.clone())
    assert torch.equal(use(Deferred.of(x, Fusion("gelu_tanh")), lead), expected)


@pytest.mark.parametrize("act", ["gelu_tanh", "swiglu"])
def test_flux_leaves_its_activations_to_the_kernels(act, monkeypatch):
    state = randomise(flux_module(**(FLUX_2 if act == "swiglu" else {})), torch.bfloat16)
    model = run(W6A8QuantizeModel, model=comfy.sd.load_diffusion_model_state_dict(state))
    seen, linear = [], kernels.linear
    monkeypatch.setattr(kernels, "linear", lambda *a: (seen.append(a[3]), linear(*a))[1])
    latent = torch.randn(1, 128 if act == "swiglu" else 16, 8, 8, device=DEVICE)
    fused = denoise(model, x=latent)
    assert [(f.act, f.lead is not None) for f in seen if f] == [(act, False), (act, False), (act, True)]
    defer_activations(model.model, lambda layer: False)
    seen.clear()
    assert relative_error(fused, denoise(model, x=latent)) < 0.02
    assert seen and not any(seen)


def test_only_layers_of_the_pack_get_a_deferred_input():
    dense = stock_model()
    model = run(W6A8QuantizeModel, model=dense, keep="txt_mlp|linear2")
    assert six_bit_layers(model)
    for subject, expected in ((dense, []), (model, ["diffusion_model.double_blocks.0.img_mlp.1"])):
        assert [name for name, m in subject.model.named_modules() if isinstance(m, DeferredActivation)] == expected


@pytest.mark.parametrize("rows", [40, 900])
def test_recording_sees_the_activated_rows_and_leaves_them_deferred(rows):
    x, lead = torch.randn(1, rows, 1024, device=DEVICE)[..., 640:], torch.randn(1, rows, 64, device=DEVICE)
    waiting, computed = (Deferred.of(x, Fusion("swiglu", lead=lead)) for _ in range(2))
    recorders = [Recorder({"layer": 256}, DEVICE) for _ in range(2)]
    recorders[0].add("layer", waiting), recorders[1].add("layer", computed.computed())
    torch.testing.assert_close(recorders[0].sums, recorders[1].sums, rtol=1e-4, atol=1e-3)
    assert waiting.fusion is not None
