"""The real nodes of popular packs on this pack's models.

A pack is looked for in the folder that W6A8_TEST_PACKS names, and in ComfyUI's custom_nodes. Nothing is downloaded.
"""

import asyncio
import contextlib
import importlib
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from support import needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.ldm.flux.math
import comfy.ldm.modules.attention
import comfy.ops
import comfy_aimdo.torch
import folder_paths
from family_support import packed, predict
from host_support import denoise, flux_lora, ran_int8, run, six_bit_layers, small
from source_support import write_gguf

from comfy_w6a8 import kernels
from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.patches import attention
from comfy_w6a8.nodes.patches.model_patcher import branches_of
from comfy_w6a8.ops.errors import W6A8Error
from testbed import comfyui, random_models
from testbed.conversion import converted
from testbed.families import FAMILIES
from testbed.flux import with_stock_lora

pytestmark = pytest.mark.usefixtures("folders")
RGTHREE, KJNODES, GGUF = "rgthree-comfy", "ComfyUI-KJNodes", "ComfyUI-GGUF"
OPTIMIZATIONS = "nodes.model_optimization_nodes"


def module_of(pack, name):
    """The pack's __init__.py is not run: that adds routes to a server, and rgthree's deletes folders."""
    places = [Path(place) for place in (os.environ.get("W6A8_TEST_PACKS"), comfyui.find() / "custom_nodes") if place]
    found = [folder for place in places for folder in place.glob("*") if folder.name.lower() == pack.lower()]
    if not found:
        pytest.skip(f"no copy of {pack} in W6A8_TEST_PACKS or custom_nodes")
    sys.modules.setdefault(pack, types.ModuleType(pack)).__path__ = [str(found[0])]
    return importlib.import_module(f"{pack}.{name}")


def ltx_nodes():
    """Importing these needs ComfyUI's server to exist. It does not listen."""
    module_of(KJNODES, "nodes")
    server = importlib.import_module("server")
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(asyncio.new_event_loop()) as loop:
        patch.setattr(folder_paths, "user_directory", folder_paths.get_output_directory())
        patch.setattr(server.PromptServer, "instance", None, raising=False)
        server.PromptServer(loop)
        return module_of(KJNODES, "nodes.ltxv_nodes")


def lora_for(name, seed=0):
    state = FAMILIES[name].state()
    layers = {
        f"diffusion_model.{key.removesuffix('.weight')}": weight
        for key, weight in state.items()
        if "blocks." in key and key.endswith(".weight") and weight.dim() == 2 and "connector" not in key
    }
    return random_models.random_lora(layers, 4, 0.2, seed)


def check_branches(name, model, loaded, expected):
    """`loaded` is `model` after another pack's loader, and `expected` after ComfyUI's."""
    got = predict(name, loaded)
    assert torch.equal(got, predict(name, expected)) and relative_error(predict(name, model), got) > 0.03
    branches = branches_of(loaded)
    assert branches.keys() == branches_of(expected).keys()
    assert branches and all(branch.beside and not branch.merge for branch in branches.values())
    assert ran_int8(loaded) and loaded.model.w6a8_ledger.written and not any(loaded.model.w6a8_ledger.traced)


@pytest.mark.parametrize("node", ["power_lora_loader", "lora_stack"])
def test_rgthrees_lora_loaders(node, folders):
    module, model = module_of(RGTHREE, f"py.{node}"), packed("flux1")
    loras = [lora_for("flux1", seed) for seed in range(3)]
    names = [save(lora, folders / "loras" / f"{index}.safetensors").name for index, lora in enumerate(loras)]
    if node == "lora_stack":
        loader = module.RgthreeLoraLoaderStack()
        loaded, _ = loader.load_lora(model, None, names[0], 0.8, names[1], 0, names[2], -0.5, "None", 1)
    else:
        rows = zip(names, (True, False, True), (0.8, 1, -0.5), strict=True)
        inputs = {f"lora_{name}": {"lora": name, "on": on, "strength": strength} for name, on, strength in rows}
        loaded, _ = module.RgthreePowerLoraLoader().load_loras(model, **inputs)
    check_branches("flux1", model, loaded, with_stock_lora(with_stock_lora(model, loras[0], 0.8), loras[2], -0.5))


@pytest.mark.parametrize("blocks", [None, {"single_blocks.0.": 0.0, "double_blocks.0.": 3.0}], ids=["all", "chosen"])
def test_kjnodes_block_lora_loader(blocks, folders):
    loader, model, lora = module_of(KJNODES, "nodes.nodes").DiTBlockLoraLoader(), packed("flux1"), lora_for("flux1")
    loaded, _ = loader.load_lora(model, 0.8, save(lora, folders / "loras" / "a.safetensors").name, blocks=blocks)
    if blocks:  # a block's value is its alpha
        lora = {key: torch.tensor(3.0) if key.endswith("alpha") else t for key, t in lora.items() if "double" in key}
    check_branches("flux1", model, loaded, with_stock_lora(model, lora, 0.8))


def test_kjnodes_ltx_lora_loader(folders):
    node, model = ltx_nodes().LTX2LoraLoaderAdvanced, packed("ltx_av")
    name = save(lora := lora_for("ltx_av"), folders / "loras" / "a.safetensors").name
    loaded, *_ = node.execute(model, name, 0.8, video=1, video_to_audio=0, audio=0, audio_to_video=0, other=1).args
    of_video = {key: tensor for key, tensor in lora.items() if "audio" not in key}
    check_branches("ltx_av", model, loaded, with_stock_lora(model, of_video, 0.8))


@pytest.mark.parametrize("name", ["flux1", "qwen_image", "z_image", "wan_i2v", "ltx_av", "minimax_h3", "sdxl"])
def test_kjnodes_sage_attention_gets_the_calls_of_fused_blocks(name, monkeypatch):
    node, calls = module_of(KJNODES, OPTIMIZATIONS).PathchSageAttentionKJ(), []

    def sageattn(q, k, v, attn_mask, is_causal, tensor_layout):  # the library needs a GPU
        calls.append(q.shape)
        assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1  # as the library does
        axis = tensor_layout.index("H") + 1
        qkv = (tensor.transpose(1, axis) for tensor in (q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(*qkv, attn_mask).transpose(1, axis)

    monkeypatch.setitem(sys.modules, "sageattention", types.SimpleNamespace(sageattn=sageattn))
    attention.choose_attention(model := packed(name), attention.FASTEST)
    (patched,) = node.patch(model, "auto")
    assert relative_error(predict(name, patched, wrappers=patched.wrappers), predict(name, model)) < 0.03
    assert calls and attention.chooser_of(patched).stood_aside == attention.OTHER_NODE
    assert model.model.w6a8_ledger.written and not any(model.model.w6a8_ledger.traced)


def wan_nag(model):
    negative = [[torch.randn(1, 8, 4096, generator=torch.Generator().manual_seed(5)), {}]]
    return module_of(KJNODES, OPTIMIZATIONS).WanVideoNAG().patch(model, negative, 11.0, 0.25, 2.5)[0]


def wan_chunks(model):
    return module_of(KJNODES, OPTIMIZATIONS).WanChunkFeedForward.execute(model, 2, 8).args[0]


def ltx_tuner(model):
    node = ltx_nodes().LTX2AttentionTunerPatch
    return node.execute(model, "", 2.0, 0.5, 1.0, 1.0, triton_kernels=False).args[0]


def minimax_low_vram(model):
    return module_of(KJNODES, "nodes.minimax_nodes").MiniMaxLowVRAMAttention.execute(model, 2).args[0]


def minimax_chunks(model):
    return module_of(KJNODES, "nodes.minimax_nodes").MiniMaxChunkFeedForward.execute(model, 2, 8).args[0]


@pytest.mark.parametrize(
    ("name", "patch"),
    [
        ("wan", wan_nag),
        ("wan", wan_chunks),
        ("ltx_av", ltx_tuner),
        ("minimax_h3", minimax_low_vram),
        ("minimax_h3", minimax_chunks),
    ],
)
def test_kjnodes_that_replace_a_forward_act_as_on_a_dense_model(name, patch):
    module_of(KJNODES, "nodes")  # a later skip would leave models to the collector, which ComfyUI's unloading races
    family, lora = FAMILIES[name], lora_for(name)
    model, dense = (with_stock_lora(subject, lora) for subject in (packed(name), family.load(family.state())))
    plain = predict(name, model)
    noise = relative_error(plain, predict(name, dense))
    assert relative_error(predict(name, patch(model)), predict(name, patch(dense))) < 1.5 * noise
    assert torch.equal(predict(name, model), plain) and ran_int8(model)


@pytest.fixture
def kjnodes_compile(monkeypatch):
    """KJNodes' module with the compile node. What that node changes in ComfyUI is put back afterwards."""
    module = module_of(KJNODES, OPTIMIZATIONS)
    monkeypatch.setattr(module, "_aimdo_patched", False)
    for name in ("cast_bias_weight", "uncast_bias_weight", "cast_modules_with_vbar", "resolve_cast_module_with_vbar"):
        monkeypatch.setattr(comfy.ops, name, getattr(comfy.ops, name))
    monkeypatch.setattr(comfy_aimdo.torch, "get_tensor_from_raw_ptr", comfy_aimdo.torch.get_tensor_from_raw_ptr)

    # What ComfyUI picks on a CPU cannot be traced.
    monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", comfy.ldm.modules.attention.attention_pytorch)
    with torch._dynamo.config.patch(cache_size_limit=64):
        yield module
    torch._dynamo.reset()


def graphs_of_compiled_flux(module, resident=1.0, **settings):
    """Runs it with a LoRA at two strengths, and checks that each pass is right and used the pack's kernels."""
    model, lora, graphs = packed("flux1"), lora_for("flux1"), []

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph.forward

    mode = "default" if torch.__version__ >= "2.8" else "max-autotune"  # its default needs torch's guard filter
    settings |= {"mode": mode, "dynamic": "false", "dynamo_cache_size_limit": 64, "debug_compile_keys": False}
    (compiled,) = module.TorchCompileModelAdvanced().patch(model, backend, **settings)
    for strength in (1.0, 0.4):
        patched = with_stock_lora(compiled, lora, strength)
        before = kernels.calls.total()
        got = predict("flux1", patched, resident=resident, wrappers=patched.wrappers)
        assert kernels.calls.total() - before >= len(six_bit_layers(patched)) > 0
        assert relative_error(got, predict("flux1", with_stock_lora(model, lora, strength))) < 0.02
    return graphs


@pytest.mark.slow
@pytest.mark.parametrize("blocks_only", [True, False])
def test_kjnodes_compile_makes_whole_graphs_that_serve_every_strength(blocks_only, kjnodes_compile):
    graphs = graphs_of_compiled_flux(
        kjnodes_compile, fullgraph=True, compile_transformer_blocks_only=blocks_only, disable_dynamic_vram=True
    )
    assert len(graphs) == (2 if blocks_only else 1) and all("comfy_w6a8.linear" in graph.code for graph in graphs)


@pytest.mark.slow
@pytest.mark.parametrize("resident", [1.0, 0.3])
def test_kjnodes_compile_runs_the_packs_kernels_with_a_graph_break_at_each_cast(resident, kjnodes_compile):
    """The node's defaults. It makes those breaks under dynamic VRAM, and here in any run."""
    kjnodes_compile.patch_aimdo_for_compile()
    assert graphs_of_compiled_flux(kjnodes_compile, resident, fullgraph=False, compile_transformer_blocks_only=True)


@pytest.fixture
def gguf_model(folders, monkeypatch):
    """A Q8_0 file of the small Flux, as ComfyUI-GGUF loads it."""
    pytest.importorskip("gguf")
    write_gguf(folders / "diffusion_models" / "flux.gguf", small("flux"))
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", dict(folder_paths.folder_names_and_paths))
    return module_of(GGUF, "nodes").UnetLoaderGGUF().load_unet("flux.gguf")[0]


def test_a_gguf_model_is_the_same_beside_one_of_the_pack(gguf_model):
    theirs = with_stock_lora(gguf_model, lora := flux_lora(0.3))
    expected = denoise(theirs)
    ours = with_stock_lora(run(W6A8ModelLoader, unet_name="flux.gguf"), lora)
    assert relative_error(denoise(ours), expected) < 0.05 and ran_int8(ours)
    assert torch.equal(denoise(theirs), expected) and not branches_of(theirs)


def test_a_model_from_the_gguf_loader_is_refused_with_the_remedy(gguf_model, folders):
    expected = denoise(gguf_model)
    save(converted(small("flux")), folders / "diffusion_models" / "flux.safetensors")
    with pytest.raises(W6A8Error, match=r"GGUF loader.*Load Diffusion Model"):
        run(W6A8Apply, model=gguf_model, file="diffusion_models/flux.safetensors")
    for node in (W6A8QuantizeModel, W6A8Save):
        with pytest.raises(W6A8Error, match="GGUF loader"):
            run(node, model=gguf_model)
    assert torch.equal(denoise(gguf_model), expected)
