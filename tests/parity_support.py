"""A model of the pack beside ComfyUI's own, with the layers' rounding taken out of the comparison.

The reference is a stock model whose dense weights are the packed ones, decoded. The pack's model multiplies by the same
weights, and does not round its activations. What differs then is the work between the layers.

Nothing here knows how a block is fused. It builds models, runs them, and asks Inspect whether their blocks ran fused.
"""

import contextlib
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

import pytest
import torch
from host_support import load, six_bit_layers

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import dispatch, unfused
from comfy_w6a8.kernels.backend import Kernel
from comfy_w6a8.kernels.types import Call
from comfy_w6a8.nodes import patch_switches
from comfy_w6a8.nodes.inspection.running import fusion
from comfy_w6a8.nodes.loading.model_copy import take_over
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.tensor import layout
from testbed.conversion import converted
from testbed.families import FAMILIES

FLOAT32_TOLERANCE = 3e-5


def _padding(inputs):
    """Ones for the text's tokens, and zeros for padding, of which each batch item has another length."""
    batch, tokens, _ = inputs["c_crossattn"].shape
    lengths = tokens - 2 - 3 * torch.arange(batch)
    return {"attention_mask": (torch.arange(tokens) < lengths[:, None]).long().to(inputs["x"].device)}


def _bias_over_all_tokens(inputs):
    """As regional prompts give to a Flux."""
    batch, tokens = len(inputs["x"]), inputs["c_crossattn"].shape[1] + 64
    bias = torch.randn(batch, tokens, tokens, generator=torch.Generator().manual_seed(2))
    return {"attention_mask": bias.to(inputs["x"].device)}


def _reference_frame(inputs):
    """Its tokens have no timestep of their own, so the frames' timesteps do not share the tokens evenly."""
    return {"reference_latent": inputs["x"][:, :, 0].flip(1)}


@dataclass(frozen=True, eq=False)
class Variant:
    family: str
    blocks: int
    config: dict  # over that of the family's small size
    extras: Callable = lambda inputs: {}  # further inputs, from the usual ones
    size: dict = field(default_factory=dict)
    batch: int = 2


_FLUX = {"depth": 2, "depth_single_blocks": 2}
_WAN = {"text_dim": 256}
_WAN_TEXT = {"text": (8, 256)}
_LTX_2_3 = {"cross_attention_adaln": True, "apply_gated_attention": True}

VARIANTS = {
    "flux1": Variant("flux1", 4, _FLUX, _bias_over_all_tokens),
    "flux2": Variant("flux2", 4, _FLUX, _bias_over_all_tokens),
    "chroma": Variant("chroma", 4, _FLUX, _bias_over_all_tokens),
    "qwen_image": Variant("qwen_image", 2, {}, _padding),
    "qwen_edit": Variant("qwen_edit", 2, {}, _padding),
    "z_image": Variant("z_image", 6, {"n_layers": 2, "n_refiner_layers": 2}),
    "lumina": Variant(
        "z_image",
        4,
        {"n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "axes_dims": [16, 24, 24], "z_image_modulation": False},
    ),
    "wan": Variant("wan", 2, _WAN, size=_WAN_TEXT),
    "wan_i2v": Variant("wan_i2v", 2, _WAN, size=_WAN_TEXT),
    "wan_22": Variant(
        "wan_22", 2, _WAN | {"in_dim_ref_conv": 48}, _reference_frame, _WAN_TEXT | {"latent": (48, 3, 8, 10)}
    ),
    "ltx": Variant("ltx", 2, {}, _padding),
    "ltx_modulated_text": Variant("ltx", 2, {"cross_attention_adaln": True}, _padding),
    "ltx_av": Variant("ltx_av", 2, {}, _padding),
    "ltx_av_gated": Variant("ltx_av", 2, _LTX_2_3, _padding),
    "minimax_h3": Variant("minimax_h3", 2, {}, batch=1),
    "krea2": Variant("krea2", 2, {}),
    "anima": Variant("anima", 2, {}),
    "ideogram4": Variant("ideogram4", 2, {}, _padding),
    "sdxl": Variant(
        "sdxl", 3, {"transformer_depth_middle": 2, "attn_precision": torch.float32}, size={"latent": (4, 4, 6)}
    ),
}


def widened(name, tensor, generator):
    """Trained norm weights, biases and tables of modulation lie far from 1 and 0."""
    noise = torch.randn(tensor.shape, generator=generator)
    if tensor.dim() == 1:
        return 0.3 * noise if name.endswith("bias") else 1 + 0.5 * noise
    return 0.5 * noise if re.search(r"scale_shift_table|\.modulation$", name) else tensor


def _give_each_norm_its_own_eps(model):
    """Large enough to show. Norms at the same place in their blocks get the same.

    So do `q_norm` and `k_norm`, as ComfyUI's kernel for the two takes one eps.
    """
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.LayerNorm | torch.nn.RMSNorm):
            place = re.sub(r"\.\d+\.", ".", name).replace("k_norm", "q_norm")
            module.eps = 0.01 + zlib.crc32(place.encode()) % 1000 / 5000


def _exact_layers(x, layers, fusion):
    weights = [kernels.dequantize(layer.weight, x.dtype) for layer in layers]
    outputs = [torch.nn.functional.linear(x, w, layer.bias) for w, layer in zip(weights, layers, strict=True)]
    return torch.cat(outputs, dim=-1)


def _exact_linear(x, layers, fusion, tallies):
    return unfused.bind(Kernel(lambda call: _exact_layers), Call.of(x, layers, fusion))(x, layers, fusion)


@contextlib.contextmanager
def without_rounding():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "linear", _exact_linear)
        patch.setattr(torch.backends.cudnn, "allow_tf32", False)
        yield


class Pair:
    """The weights of one variant. `gains` are (pattern, factor), for the tensors whose names match."""

    def __init__(self, name, gains=(), keep=""):
        self.variant = variant = VARIANTS[name]
        family = FAMILIES[variant.family]
        small = family.sizes["small"]
        size = replace(small, config=small.config | variant.config, detected=False, **variant.size)
        self.family = replace(family, sizes={"small": size})

        generator = torch.Generator().manual_seed(5)
        state = {key: widened(key, tensor, generator) for key, tensor in self.family.state().items()}
        for pattern, factor in gains:
            matches = [key for key in state if re.search(pattern, key)]
            assert matches, pattern
            state |= {key: state[key] * factor for key in matches}
        state = {key: tensor.bfloat16() for key, tensor in state.items()}

        self._packed = converted(state, Options(format="int8", keep=keep))  # the quickest to make and to decode
        self._dense = state | {
            f"{key.removeprefix('diffusion_model.')}.weight": kernels.dequantize(layout.unwrap(layer.weight)).cpu()
            for key, layer in six_bit_layers(self.ours(torch.float32)).items()
        }

    def _model(self, state, dtype):
        model = self.family.load(state, dtype=dtype)
        model.set_model_compute_dtype(dtype)
        _give_each_norm_its_own_eps(model.model)
        return model

    def stock(self, dtype):
        return self._model(self._dense, dtype)

    def ours(self, dtype, off=""):
        """`off` is a patch: without written_blocks every block is traced, and without fused_blocks none is fused."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(patch_switches.SWITCH, off)
            take_over(model := self._model(self._packed, dtype))
        return model

    def run(self, model, plain=False, resident=1.0, **options):
        """What the network predicts. A `plain` pass has a batch of one, and no mask or reference."""
        load(model, resident)
        inputs = self.family.inputs(model, batch=1 if plain else self.variant.batch)
        inputs |= {} if plain else self.variant.extras(inputs)
        if "guidance" in inputs:  # its embedding takes a thousand times this, which BF16 must hold exactly
            inputs["guidance"].fill_(4)
        with without_rounding():
            return (model.model.apply_model(**inputs, transformer_options=options) - inputs["x"]).cpu()

    def run_fused(self, model, **how):
        """A block that the pack gives back to ComfyUI would agree with ComfyUI whatever its fused form does."""
        ledger = model.model.w6a8_ledger
        before, result = ledger.fused, self.run(model, **how)
        is_as_meant = not ledger.unfused and not any(ledger.traced)  # which are reasons against a hand-written form
        assert is_as_meant and ledger.fused - before >= self.variant.blocks, fusion(model, True).text
        return result


pair_of = lru_cache(maxsize=2)(Pair)
