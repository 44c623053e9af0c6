import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file
from source_support import COMFY, comfy_layer, under
from support import convert, header_of, needs_gpu, needs_host, needs_kitchen_oracle, save

from testbed.metrics import relative_error

needs_host()

import comfy.memory_management
import comfy.model_management
import comfy.sd
import comfy.utils
from host_support import denoise, encode, ran_int8, run, sample, six_bit_layers, small, stock_model

from comfy_w6a8.kernels import dispatch
from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader, W6A8TextEncoderLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import marker_tensor
from comfy_w6a8.ops.tensor import layout
from testbed.random_models import clip_module, flux_module, randomise, wan_module

pytestmark = pytest.mark.usefixtures("folders")
LAYER = "double_blocks.0.img_attn.qkv"


def saved_name(ui):
    return ui["text"][0].partition("/")[2]


@pytest.fixture
def flux_file(folders):
    source = save(small("flux"), folders / "diffusion_models" / "dense.safetensors", {"config": '{"a": 1}'})
    assert convert(source, "-o", source.with_name("flux.safetensors"), "--group-size", 32) == 0
    return source.with_name("flux.safetensors")


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_quantize_save_load_sample(kind):
    dense = stock_model(kind)
    expected = sample(dense)
    model = run(W6A8QuantizeModel, model=dense)
    result = sample(model)
    assert 0 < relative_error(result, expected) < 0.05
    assert ran_int8(model)
    assert torch.equal(sample(dense), expected)
    assert not six_bit_layers(dense)
    loaded = run(W6A8ModelLoader, unet_name=saved_name(run(W6A8Save, model=model, filename_prefix=kind)))
    assert torch.equal(sample(loaded), result)
    assert ran_int8(loaded)


def test_comfyui_accounts_for_the_packed_size_and_the_dense_model_can_go():
    dense = stock_model()
    size, alive = dense.model_size(), weakref.ref(dense.model)
    model = run(W6A8QuantizeModel, model=dense)
    saving = sum(
        layer.weight.numel() * (layer.weight.dtype.itemsize - 13 / 16) for layer in six_bit_layers(model).values()
    )
    assert model.model_size() == pytest.approx(size - saving, rel=0.02)
    del dense
    gc.collect()
    assert alive() is None


def test_patches_on_the_input_are_merged_first():
    dense, patched = stock_model(), stock_model()
    for name in (f"{LAYER}.weight", f"{LAYER}.bias", "img_in.weight"):
        patched.add_patches({f"diffusion_model.{name}": (torch.randn(small("flux")[name].shape) * 0.1,)})
    model = run(W6A8QuantizeModel, model=patched)
    result, expected = sample(model), sample(patched)
    assert relative_error(result, expected) < 0.2 * relative_error(sample(dense), expected)
    assert not model.patches
    assert len(patched.patches) == 3
    assert torch.equal(sample(run(W6A8ModelLoader, unet_name=saved_name(run(W6A8Save, model=model)))), result)


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_quantizing_while_loading_equals_the_command_line(folders, flux_file, prefix):
    source = save({prefix + k: v for k, v in small("flux").items()}, folders / "diffusion_models" / "a.safetensors")
    convert(source, "-o", source.with_name("b.safetensors"), "--group-size", 32)
    expected = sample(run(W6A8ModelLoader, unet_name=flux_file.name))
    assert torch.equal(sample(run(W6A8ModelLoader, unet_name="a.safetensors", group_size="32")), expected)
    assert torch.equal(sample(run(W6A8ModelLoader, unet_name="b.safetensors")), expected)


@pytest.mark.skipif(
    comfy.memory_management.aimdo_enabled, reason="dynamic VRAM fills the T5-XXL that it lacks with 19 GB of zeros"
)
def test_all_in_one_checkpoint(folders):
    parts = {
        "model.diffusion_model.": small("flux"),
        "text_encoders.clip_l.transformer.": randomise(clip_module(), torch.half),
    }
    source = save(
        {p + k: v for p, state in parts.items() for k, v in state.items()}, folders / "checkpoints" / "a.safetensors"
    )
    convert(source, "-o", source.with_name("b.safetensors"))
    assert not any(
        name.startswith("text_encoders.") and "comfy_quant" in name
        for name in load_file(source.with_name("b.safetensors"))
    )
    for name in ("a.safetensors", "b.safetensors"):
        model, clip, _ = run(W6A8CheckpointLoader, ckpt_name=name)
        assert relative_error(sample(model), sample(stock_model())) < 0.05
        assert ran_int8(model)
        assert clip.cond_stage_model.clip_l is not None and not six_bit_layers(clip)


@pytest.mark.parametrize("style", ["nested", "header", "bytes", "old label"])
def test_files_from_other_converters(flux_file, style):
    state, metadata = load_file(flux_file), None
    layers = [key.removesuffix(".comfy_quant") for key in state if key.endswith(".comfy_quant")]
    for layer in layers:
        marker = {"format": "asym_w4a8_int8" if style == "old label" else "w6a8_int8", "params": {"group_size": 32}}
        state[f"{layer}.comfy_quant"] = marker_tensor(marker)
        if style == "bytes":
            state[f"{layer}.weight_s_rel"] = state[f"{layer}.weight_s_rel"].view(torch.uint8)
        if style == "header":
            del state[f"{layer}.comfy_quant"]
            metadata = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, marker)})}
    save(state, flux_file.with_name("other.safetensors"), metadata)
    results = [sample(run(W6A8ModelLoader, unet_name=name)) for name in ("other.safetensors", flux_file.name)]
    assert torch.equal(*results)


def test_a_missing_scale_names_the_file_and_the_layer(flux_file):
    state = load_file(flux_file)
    del state[f"{LAYER}.weight_s_channel"]
    save(state, flux_file.with_name("broken.safetensors"))
    with pytest.raises(W6A8Error, match=f"broken.safetensors: layer {LAYER}: its weight_s_channel is missing"):
        run(W6A8ModelLoader, unet_name="broken.safetensors")


def test_portable_layers_load_as_int8(folders):
    state = randomise(wan_module(ffn_dim=640), torch.bfloat16)
    save(state, folders / "diffusion_models" / "wan.safetensors")
    dense = comfy.sd.load_diffusion_model_state_dict(state)
    for model in (
        run(W6A8ModelLoader, unet_name="wan.safetensors", portable=True),
        run(W6A8QuantizeModel, model=dense, portable=True),
    ):
        assert model.model.diffusion_model.blocks[0].ffn[2].quant_format == "int8_tensorwise"
        assert relative_error(sample(model), sample(dense)) < 0.05


def test_the_config_header_survives_saving(folders, flux_file):
    stock = comfy.sd.load_diffusion_model(str(flux_file.with_name("dense.safetensors")))
    for model in (run(W6A8ModelLoader, unet_name=flux_file.name), run(W6A8QuantizeModel, model=stock), stock):
        path = folders / "output" / run(W6A8Save, model=model)["text"][0]
        assert header_of(path)["config"] == '{"a": 1}'
        assert f"{LAYER}.weight_s_rel" in load_file(path)


def test_apply_a_file(flux_file):
    model, _ = run(W6A8Apply, model=stock_model(), file=f"diffusion_models/{flux_file.name}")
    assert relative_error(sample(model), sample(run(W6A8ModelLoader, unet_name=flux_file.name))) < 0.01
    assert ran_int8(model)
    with pytest.raises(W6A8Error, match="none of its layers fits"):
        run(W6A8Apply, model=stock_model("wan"), file=f"diffusion_models/{flux_file.name}")
    wider = comfy.sd.load_diffusion_model_state_dict(randomise(wan_module(ffn_dim=768), torch.bfloat16))
    name = saved_name(run(W6A8Save, model=stock_model("wan")))
    with pytest.raises(W6A8Error, match=r"layer blocks.0.ffn.0: it is \(512, 256\) in the file"):
        run(W6A8Apply, model=wider, file=f"diffusion_models/{name}")
    with pytest.raises(W6A8Error, match="no W6A8, W4A8 or INT8"):
        run(W6A8Apply, model=stock_model())


def flux_like(share):
    """The small Flux, with so much of each weight taken from another of the same shapes."""
    other = randomise(flux_module(), torch.bfloat16, seed=1)
    return {name: torch.lerp(tensor, other[name], share) for name, tensor in small("flux").items()}


def held_as(kind, state):
    """A MODEL whose block layers are dense, the pack's, or as a stock loader holds another converter's."""
    own = kind in ("w6a8", "w4a8")
    if kind in COMFY and not own:
        for name in [name for name in state if "_blocks." in name and state[name].dim() == 2]:
            state = state | under(name.removesuffix(".weight"), comfy_layer(kind, state[name])[0])
    model = comfy.sd.load_diffusion_model_state_dict(dict(state))
    return run(W6A8QuantizeModel, model=model, format=kind) if own else model


@pytest.mark.parametrize(
    ("held", "file_format"),
    [("dense", "w6a8"), ("dense", "w4a8"), ("w4a8", "int8"), ("w6a8", "w6a8"), ("int8 convrot", "w6a8"),
     ("e4m3", "int8"), ("nvfp4", "w6a8")],
)  # fmt: skip
def test_apply_tells_the_same_model_from_a_finetune_and_from_another(folders, held, file_format):
    path = folders / "diffusion_models" / "a.safetensors"
    assert convert(save(small("flux"), folders / "dense.safetensors"), "-o", path, "--format", file_format) == 0
    save(load_file(path), path.with_stem("b"))  # without the pack's record, as from another converter

    def applied(share):
        return W6A8Apply.execute(model=held_as(held, flux_like(share)), file="diffusion_models/b.safetensors")

    same, finetune = applied(0), applied(0.2)
    assert "warnings" not in same.ui and "have the file's weights" in same.ui["text"][1]
    assert "as a finetune's are. The file's run in its quantized layers" in finetune.ui["warnings"][0]
    weights = (six_bit_layers(r.args[0])[f"diffusion_model.{LAYER}"].weight.dequantize() for r in (same, finetune))
    assert torch.equal(*weights)
    with pytest.raises(W6A8Error, match=r"b\.safetensors: it was made from another model"):
        applied(1)


def test_apply_with_no_file_adopts_what_a_stock_loader_made(flux_file):
    stock = comfy.sd.load_diffusion_model_state_dict(compat.relabel(load_file(flux_file)))
    model, _ = run(W6A8Apply, model=stock)
    assert torch.equal(sample(model), sample(run(W6A8ModelLoader, unet_name=flux_file.name)))
    assert not layout.is_own(stock.model.diffusion_model.get_submodule(LAYER).weight)


@needs_gpu
def test_head_norms_of_unfused_blocks_run_on_the_packs_kernel_resident_or_offloaded(monkeypatch):
    monkeypatch.setenv("COMFY_W6A8_DISABLE_PATCHES", "fused_blocks")
    model, operations, run_operation = run(W6A8QuantizeModel, model=stock_model()), [], dispatch.run
    expected = denoise(model)
    monkeypatch.setattr(dispatch, "run", lambda name, *rest: (operations.append(name), run_operation(name, *rest))[1])
    assert torch.equal(denoise(model, resident=0), expected)
    denoise(stock_model())
    assert operations == ["head_norm"] * 6


def test_apply_spares_norms_the_same_casts_as_the_loader(flux_file):
    def casting(model):
        norms = (torch.nn.LayerNorm, torch.nn.RMSNorm)
        return {name for name, m in model.model.named_modules() if isinstance(m, norms) and m.comfy_cast_weights}

    stock = comfy.sd.load_diffusion_model_state_dict(compat.relabel(load_file(flux_file)))
    applied, _ = run(W6A8Apply, model=stock)
    assert casting(applied) == casting(run(W6A8ModelLoader, unet_name=flux_file.name)) < casting(stock)


@needs_kitchen_oracle
def test_our_files_sample_on_kitchens_layout(flux_file):
    stock = comfy.sd.load_diffusion_model_state_dict(compat.relabel(load_file(flux_file)))
    assert relative_error(sample(stock), sample(run(W6A8ModelLoader, unet_name=flux_file.name))) < 0.02


def test_a_second_model_for_compile_or_another_gpu_keeps_the_layout(flux_file):
    model = run(W6A8ModelLoader, unet_name=flux_file.name)
    expected = sample(model)
    twin = model.clone(force_deepcopy=True)
    assert twin.model is not model.model
    assert torch.equal(sample(twin), expected)
    assert ran_int8(twin)


def test_text_encoder(folders):
    path = save(small("t5"), folders / "text_encoders" / "t5.safetensors")
    dense = comfy.sd.load_clip([str(path)], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)
    clip = run(W6A8QuantizeTextEncoder, clip=dense)
    result = encode(clip)
    assert ran_int8(clip) and not six_bit_layers(dense)
    name = saved_name(run(W6A8Save, clip=clip))
    assert torch.equal(encode(run(W6A8TextEncoderLoader, clip_name=name, type="stable_audio")), result)
    exact = run(W6A8TextEncoderLoader, clip_name=name, type="stable_audio", weight_only=True)
    assert not torch.equal(encode(exact), result)
    assert all(set(layer.calls) == {"dequantized"} for layer in six_bit_layers(exact).values())
    applied = run(W6A8Apply, clip=dense, file=f"text_encoders/{name}")[1]
    assert torch.equal(encode(applied), result)
    other = {name: tensor.flip(0) for name, tensor in small("t5").items()}
    other = comfy.sd.load_text_encoder_state_dicts([other], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)
    with pytest.raises(W6A8Error, match="made from another model"):
        run(W6A8Apply, clip=other, file=f"text_encoders/{name}")


def test_progress_and_cancel(folders, monkeypatch):
    seen, dense = [], stock_model()
    monkeypatch.setattr(comfy.utils, "PROGRESS_BAR_HOOK", lambda done, total, *_, **__: seen.append(done / total))
    run(W6A8QuantizeModel, model=dense)
    assert seen[0] == 0 and seen[-1] == 1
    monkeypatch.setattr(
        comfy.utils, "PROGRESS_BAR_HOOK", lambda *_, **__: comfy.model_management.interrupt_current_processing()
    )
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        run(W6A8Save, model=dense)
    assert not list(folders.glob("output/*/*"))
