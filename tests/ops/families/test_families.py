"""ComfyUI recognises each family after conversion just as before. The models are its own classes, on meta tensors."""

import ast
import importlib
import inspect
import re

import pytest
import torch
from support import needs_host

needs_host()

import comfy.model_detection
import comfy.sd
import comfy.supported_models
import comfy.text_encoders.llama

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.families.policy import unloadable
from comfy_w6a8.ops.families.table import FAMILIES
from comfy_w6a8.ops.formats import Entry
from comfy_w6a8.ops.layer_kinds import is_embedding
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source, missing, rename
from testbed.random_models import clip_module, flux_module, on_meta, t5_module, wan_module
from testbed.released_shapes import ANIMA

FLUX = {"hidden_size": 3072, "num_heads": 24, "context_in_dim": 4096, "depth": 2}


def build(path, **config):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"comfy.ldm.{module}"), name)(**config, **on_meta())


def sdxl():
    config = comfy.supported_models.SDXL.unet_config | comfy.supported_models.SDXL.unet_extra_config
    return build(
        "modules.diffusionmodules.openaimodel.UNetModel", **config, image_size=32, in_channels=4, out_channels=4,
        num_classes="sequential", num_res_blocks=[2, 2, 2], channel_mult=[1, 2, 4], use_spatial_transformer=True,
        transformer_depth_middle=10, transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10], legacy=False,
    )  # fmt: skip


DIFFUSION = {
    "Flux.1": lambda: flux_module(**FLUX),
    "Flux.2": lambda: flux_module(**FLUX, global_modulation=True, mlp_silu_act=True, mlp_ratio=3.0, vec_in_dim=None),
    "Chroma": lambda: build(
        "chroma.model.Chroma", in_channels=64, out_channels=64, mlp_ratio=4.0, depth_single_blocks=2, theta=10000,
        axes_dim=[16, 56, 56], patch_size=2, qkv_bias=True, in_dim=64, out_dim=3072, hidden_dim=5120, n_layers=5,
        txt_ids_dims=[], vec_in_dim=None, **FLUX,
    ),
    "Wan": lambda: wan_module(dim=1536, ffn_dim=8960, num_heads=12, num_layers=2),
    "Qwen-Image": lambda: build("qwen_image.model.QwenImageTransformer2DModel", num_layers=2),
    "Z-Image": lambda: build(
        "lumina.model.NextDiT", dim=3840, n_layers=8, n_heads=30, n_kv_heads=30, cap_feat_dim=2560, qk_norm=True,
        in_channels=16, axes_dims=[32, 48, 48], z_image_modulation=True, ffn_dim_multiplier=8 / 3,
    ),
    "LTX": lambda: build("lightricks.model.LTXVModel", num_layers=2),
    "HunyuanVideo": lambda: build(
        "hunyuan_video.model.HunyuanVideo", in_channels=16, out_channels=16, vec_in_dim=768, mlp_ratio=4.0,
        depth_single_blocks=2, axes_dim=[16, 56, 56], theta=256, patch_size=[1, 2, 2], qkv_bias=True,
        guidance_embed=True, byt5=False, meanflow=False, use_cond_type_embedding=False, vision_in_dim=None,
        meanflow_sum=False, **FLUX,
    ),
    "SDXL": sdxl,
    "SD3": lambda: build(
        "modules.diffusionmodules.mmdit.OpenAISignatureMMDITWrapper", input_size=None, depth=24, in_channels=16,
        adm_in_channels=2048, num_patches=36864, pos_embed_max_size=192,
        context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 1536}},
    ),
    "MiniMax-H3": lambda: build("minimax.model.MiniMaxH3Model", num_layers=2),
    "Krea2": lambda: build("krea2.model.SingleStreamDiT", layers=2),
    "Anima": lambda: build("anima.model.Anima", **ANIMA | {"num_blocks": 8}),
    "Ideogram 4": lambda: build("ideogram4.model.Ideogram4Transformer2DModel", num_layers=2),
}  # fmt: skip


def language_model(name):
    return getattr(comfy.text_encoders.llama, name)({}, None, **on_meta())


TEXT = [
    ("T5/UMT5", t5_module),
    ("T5/UMT5", lambda: t5_module("umt5_config_xxl.json")),
    ("CLIP", clip_module),
    *(
        ("Llama/Qwen/Gemma", lambda n=name: language_model(n))
        for name in ("Llama2", "Qwen3_4B", "Qwen25_7BVLI", "Gemma2_2B")
    ),
]


def converted(module, family, prefix="", **options):
    state = {prefix + name: tensor for name, tensor in module.state_dict().items()}
    source = Source(family, {name: Entry.of(tensor) for name, tensor in state.items()})
    assert rename.foreign_naming(source) is None
    missing.require_complete(source)
    plan = make_plan(source, Options(**options))
    assert plan.families == [family]
    for planned, _ in plan.conversions().values():
        layer = module.get_submodule(planned.name.removeprefix(prefix))
        # Only the layers that a model takes from its `operations` can load packed weights.
        kind = torch.nn.Embedding if is_embedding(planned.name) else torch.nn.Linear
        assert isinstance(layer, kind) and type(layer) is not kind, planned.name
    after = {
        name: torch.empty(shape, dtype=dtype, device="meta") for name, (shape, dtype) in plan.specs(source).items()
    }
    assert sum(t.nbytes for t in after.values()) < 0.7 * sum(t.nbytes for t in state.values())
    return state, after


def test_every_family_has_a_case():
    elsewhere = {"gpt-oss", "MiniMax-H3 VAE"}  # in the tests of banks and of the VAE loader
    assert {family.name for family in FAMILIES if family.signature} == {*DIFFUSION, *dict(TEXT), *NEWER, *elsewhere}


# ComfyUI 0.33 lacks these, so the names are from the source of 0.42: tensors that are no layers, the layers that are
# quantized, and those that stay.
NEWER = {
    "FLUX.3": (
        "",
        "content_mode_blocks.image.0.qkv content_mode_blocks.image.0.attn_out txt_mode_blocks.0.mlp_in "
        "txt_mode_blocks.0.mlp_out single_blocks.0.q_proj single_blocks.0.attn_out",
        "txt_in emb_in.image time_in.in_layer single_stream_modulations.txt.lin early_stream_modulations.image.lin "
        "final_layer.image.linear final_layer.image.adaLN_modulation.1",
    ),
    "Qwen-Image 2.1": (
        "txt_in.text_norm.weight transformer_blocks.0.attn.norm_q.weight",
        "transformer_blocks.0.attn.to_q transformer_blocks.0.attn.to_out.0 transformer_blocks.0.img_mlp.gate_up",
        "img_in txt_in.in_layer modulation.1 proj_out norm_out.linear",
    ),
    "MOSS-Image": (
        "",
        "layers.0.proj.qkv layers.0.proj.o layers.0.proj.ffn_up_gate layers.0.proj.ffn_down",
        "shared_block_modulation video_embedder text_embedder.blocks.0.qkv text_embedder.blocks.0.ffn_up "
        "time_embedding.0 final_linear_video",
    ),
    "Fibo 2": (
        "perceiver.latent_queries noise_refiner.0.attention.k_norm.weight",
        "layers.0.attention.qkv layers.0.feed_forward.w13 layers.6.cross_attention.to_kv layers.6.attention.out "
        "noise_refiner.0.attention.qkv noise_refiner.0.feed_forward.w2",
        "x_embedder perceiver.layers.0.ffn.w13 perceiver.layers.0.cross_attention.to_kv final_layer.linear",
    ),
    "Ming": (
        "query_tokens",
        "thinker.embed_tokens thinker.layers.0.attention.query_key_value thinker.layers.0.mlp.gate_proj "
        "thinker.layers.1.mlp.experts.gate_up_proj thinker.layers.1.mlp.shared_experts.gate_proj "
        "connector.layers.0.mlp.gate_proj connector.layers.0.self_attn.q_proj",
        "thinker.layers.1.mlp.gate.proj thinker.layers.1.mlp.image_gate.proj vision.blocks.0.attn.qkv "
        "vision.blocks.0.attn.proj linear_proj.0 proj_in proj_directvlm.1",
    ),
}


@pytest.mark.parametrize("family", NEWER)
def test_families_of_newer_hosts(family):
    others, quantized, kept = (names.split() for names in NEWER[family])
    shapes = {f"{layer}.weight": (8, 256, 256) if ".experts." in layer else (256, 256) for layer in quantized + kept}
    shapes |= dict.fromkeys(others, (256,))
    source = Source(family, {name: Entry.of(torch.empty(shape, device="meta")) for name, shape in shapes.items()})
    assert rename.foreign_naming(source) is None
    plan = make_plan(source, Options())
    assert plan.families == [family]
    assert [planned.name for planned in plan.layers if planned.format] == quantized


OPTIONS = [{}, {"include": ".*"}, {"include": ".*", "format": "w4a8"}]


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("family", DIFFUSION)
def test_diffusion_models(family, prefix):
    module = DIFFUSION[family]()
    for options in OPTIONS:
        states = converted(module, family, prefix, **options)
        before, after = (comfy.model_detection.model_config_from_unet(state, prefix) for state in states)
        assert before is not None
        assert (type(after), after.unet_config) == (type(before), before.unet_config), options
        assert after.quant_config


def detection_raises(state):
    try:
        comfy.model_detection.detect_unet_config(state, "")
    except KeyError:
        return True
    return False


@pytest.mark.parametrize("family", DIFFUSION)
def test_a_model_is_refused_without_any_tensor_that_detection_indexes(family):
    looked_up = set()

    class Watched(dict):
        def __getitem__(self, name):
            looked_up.add(name)
            return super().__getitem__(name)

    state = DIFFUSION[family]().state_dict()
    assert not detection_raises(Watched(state))
    (row,) = (row for row in FAMILIES if row.name == family)
    fatal = {name for name in looked_up if detection_raises({k: t for k, t in state.items() if k != name})}
    assert set(row.needs.split()) <= state.keys()
    for name in fatal | set(row.needs.split()):
        if not re.fullmatch(row.signature, name):  # without that, it is a model of no known family
            source = Source(family, {key: Entry.of(tensor) for key, tensor in state.items() if key != name})
            with pytest.raises(W6A8Error, match=f"lacks {re.escape(name)}"):
                missing.require_complete(source)


@pytest.mark.parametrize(("family", "module"), TEXT)
def test_text_encoders(family, module):
    module = module()
    for options in OPTIONS:
        before, after = map(comfy.sd.detect_te_model, converted(module, family, **options))
        assert before is not None
        assert after == before, options


def columns_read_by_detection():
    """The weights of which ComfyUI's source takes `.shape[1]` or `.shape[-1]`, followed through its variables."""
    tree = ast.parse(inspect.getsource(comfy.model_detection.detect_unet_config))
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.Subscript)]
    variables, found = {}, set()

    def weights_in(expression):
        for node in ast.walk(expression):
            if isinstance(node, ast.Name):
                yield from variables.get(node.id, ())
            elif isinstance(node, ast.Constant) and str(node.value).endswith(".weight"):
                yield node.value.removeprefix("{}").removesuffix(".weight")

    for node in sorted(nodes, key=lambda node: node.lineno):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            variables[node.targets[0].id] = list(weights_in(node.value))
        elif isinstance(node, ast.Subscript) and ast.unparse(node.slice) in ("1", "-1"):
            found |= set(weights_in(node.value))
    return found


def test_include_reaches_no_weight_whose_columns_comfyui_reads():
    convolutions = {
        "x_embedder.proj", "img_in.proj", "lq_proj.latent_proj.0", "patch_embedding", "vace_patch_embedding",
        "ref_conv", "head.projects.0", "input_blocks.0.0",
    }  # fmt: skip
    read = columns_read_by_detection() - convolutions
    assert {"txt_in", "latent_in", "first"} < read
    assert not [layer for layer in read for prefix in ("", "model.model.") if not unloadable(prefix + layer)]
