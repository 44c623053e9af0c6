"""Helpers for tests in a real ComfyUI. All models here have random weights."""

import contextlib
import itertools
import types
from dataclasses import replace
from functools import cache

import comfy.model_management
import comfy.model_prefetch
import comfy.sample
import comfy.sd
import torch
from comfy_extras.nodes_hooks import SetClipHooks

from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.layers.linear import W6A8Linear
from comfy_w6a8.nodes.loading import model_copy
from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.formats import INT8, W4A8, W6A8, Entry
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source
from testbed import random_models


@cache
def _state(kind):
    modules = {
        "flux": random_models.flux_module,
        "wan": random_models.wan_module,
        "t5": lambda: random_models.t5_module("t5_config_base.json", num_layers=12, d_ff=3072),
    }
    return random_models.randomise(modules[kind](), torch.bfloat16)


def small(kind):
    """The state dict of a small "flux" or "wan", or of a "t5" of base size."""
    return dict(_state(kind))


def stock_model(kind="flux"):
    return comfy.sd.load_diffusion_model_state_dict(small(kind))


def reference_model():
    """The small Flux without dynamic VRAM, which merges a DoRA less exactly and an OFT not at all."""
    return comfy.sd.load_diffusion_model_state_dict(small("flux"), disable_dynamic=True)


def mixed_model():
    """The small Flux with W4A8, W6A8 and INT8 layers by turns."""
    source = Source("flux", {name: Entry.of(tensor) for name, tensor in small("flux").items()})
    plan = make_plan(source, Options())
    formats = itertools.cycle([W4A8(16, 256), W6A8(32, 256), INT8(0, 256)])
    plan.layers = [replace(layer, format=next(formats)) if layer.format else layer for layer in plan.layers]
    model = comfy.sd.load_diffusion_model_state_dict(
        compat.relabel(dict(Conversion(source, plan, Options()).tensors()))
    )
    model_copy.take_over(model)
    return model


def run(node, **inputs):
    result = node.execute(**inputs)
    return result.args[0] if len(result.args) == 1 else result.args or result.ui


def sample(model, **extras):
    """Two Euler steps from fixed noise. `extras` go into the conditioning."""
    wan = model.model.model_config.unet_config["image_model"].startswith("wan")
    generator = torch.Generator().manual_seed(3)
    noise = torch.randn((1, 16, 2, 8, 8) if wan else (1, 16, 16, 16), generator=generator)
    context = torch.randn(1, 8, 4096 if wan else 256, generator=generator)
    conditioning = [[context, {"pooled_output": torch.randn(1, 256, generator=generator), **extras}]]
    return comfy.sample.sample(
        model,
        noise,
        2,
        1.0,
        "euler",
        "simple",
        conditioning,
        conditioning,
        torch.zeros_like(noise),
        disable_pbar=True,
        seed=0,
    )


def load(patcher, resident=1.0):
    """Load with about this share of the weights in VRAM. On a CPU the rest still takes the offloaded path."""
    comfy.model_management.load_models_gpu([patcher], force_full_load=True)
    if resident < 1 and patcher.is_dynamic():
        patcher.model.dynamic_vbars[patcher.load_device].set_watermark(int(patcher.model_size() * resident))
    elif resident < 1:
        patcher.partially_unload(patcher.offload_device, patcher.model_size() * (1 - resident) if resident else 1e30)


def denoise(model, resident=1.0, **inputs):
    """What one pass of a Flux predicts."""
    load(model, resident)
    inputs = random_models.flux_inputs(model) | inputs
    return ((inputs["x"] - model.model.apply_model(**inputs)) / inputs["t"]).cpu()


def flux_lora(share=0.05, rank=4, seed=0, kind="lora"):
    """A LoRA file on every block layer of the small Flux."""
    layers = {
        f"diffusion_model.{name.removesuffix('.weight')}": weight
        for name, weight in small("flux").items()
        if "_blocks." in name and weight.dim() == 2
    }
    return random_models.ADAPTERS[kind](layers, rank, share, seed)


def with_clip_hooks(clip, hooks):
    """Under dynamic VRAM, ComfyUI's node hooks a copy of any encoder and goes on running the original."""
    (hooked,) = SetClipHooks().apply_hooks(clip, False, False, hooks)
    hooked.cond_stage_model = hooked.patcher.model
    return hooked


def encode(clip, text="a red fox in deep snow"):
    return clip.encode_from_tokens(clip.tokenize(text))


def six_bit_layers(subject):
    model = getattr(subject, "patcher", subject).model
    return {name: module for name, module in model.named_modules() if isinstance(module, W6A8Linear)}


def ran_int8(subject):
    """Whether every 6-bit layer has run, and never dequantized. MiniMax-H3's refiner runs before a pass, not in it."""
    layers = [layer for name, layer in six_bit_layers(subject).items() if ".token_refiner." not in name]
    return bool(layers) and all(layer.calls and "dequantized" not in layer.calls for layer in layers)


def memory_compiler(monkeypatch):
    """Gives ComfyUI the pause that newer versions have. Returns the state of the recording."""
    graph = types.SimpleNamespace(paused=False)

    @contextlib.contextmanager
    def pause_malloc_graph():
        graph.paused = True
        try:
            yield
        finally:
            graph.paused = False

    monkeypatch.setattr(comfy.model_prefetch, "pause_malloc_graph", pause_malloc_graph, raising=False)
    return graph
