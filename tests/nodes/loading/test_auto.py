"""What the loaders do with every input at its default, for each kind of file, on a card with room and without."""

import re

import pytest
import torch
from source_support import checkpoint, comfy_layer, sharded, under, write_gguf
from support import DEVICE, convert, needs_host, save

from testbed import stored_weights
from testbed.metrics import relative_error

needs_host()

import comfy.model_management
import comfy.sd
from comfy_kitchen.tensor import QuantizedTensor
from host_support import denoise, encode, ran_int8, six_bit_layers, small, stock_model

from comfy_w6a8.nodes.definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader, W6A8TextEncoderLoader
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.loading import fit
from comfy_w6a8.ops.formats import INT8, W6A8, OwnFormat, marker_tensor
from comfy_w6a8.ops.planning import card_fit, loader_auto
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import open_source

pytestmark = pytest.mark.usefixtures("folders")
FP8 = torch.float8_e4m3fn


def legacy_fp8(weight):
    parts = stored_weights.scaled_fp8(weight)
    return {"weight": parts["weight"], "scale_weight": parts["weight_scale"]}


def unnamed_int8(weight):
    parts = stored_weights.int8_convrot(weight)
    marker = marker_tensor({"convrot": True, "convrot_groupsize": 256, "per_row": True})
    return parts | {"comfy_quant": marker, "weight_scale": parts["weight_scale"].flatten()}


WRITERS = {
    "INT8": stored_weights.int8_convrot,
    "unnamed INT8": unnamed_int8,
    "FP8": stored_weights.scaled_fp8,
    "legacy FP8": legacy_fp8,
    "NVFP4": lambda weight: comfy_layer("nvfp4", weight)[0],
}


def stored(kind, model="flux"):
    """With the matrices of its blocks quantized, but for a Flux's modulation."""
    state = small(model)
    if kind == "plain FP8":
        return {name: tensor.to(FP8) for name, tensor in state.items()}
    for name, weight in small(model).items():
        if kind in WRITERS and "block" in name and weight.dim() == 2 and not re.search("mod|relative", name):
            state |= under(name.removesuffix(".weight"), WRITERS[kind](weight))
    return state | ({"scaled_fp8": torch.zeros(0, dtype=FP8)} if kind == "legacy FP8" else {})


@pytest.fixture
def card(monkeypatch):
    """Leaves room for so many bytes of the small Flux. On a GPU that is done by ComfyUI's own --reserve-vram."""

    def with_room(weights):
        working = stock_model().model.memory_required([1, 16, 128, 128])
        needed = round(weights * (1 + card_fit.LORA_SHARE) + card_fit.IN_USE + working)
        if DEVICE.type == "cpu":
            monkeypatch.setattr(fit, "card_memory", lambda device: needed + comfy.model_management.EXTRA_RESERVED_VRAM)
        else:
            monkeypatch.setattr(comfy.model_management, "EXTRA_RESERVED_VRAM", fit.card_memory(DEVICE) - needed)

    return with_room


def load(folders, state, **inputs):
    save(state, folders / "diffusion_models" / "a.safetensors")
    return W6A8ModelLoader.execute("a.safetensors", **inputs)


def kinds(subject):
    return {type(layer.format) for layer in six_bit_layers(subject).values()}


def error(model):
    return relative_error(denoise(model), denoise(stock_model()))


@pytest.mark.parametrize("kind", ["INT8", "unnamed INT8"])
def test_an_int8_model_that_fits_runs_as_it_is_on_our_kernels(folders, card, monkeypatch, kind):
    card(100_000_000)
    monkeypatch.delattr(OwnFormat, "encode")
    result = load(folders, stored(kind))
    assert re.fullmatch(
        r"Loaded as it is, because at [\d.]+ MB it stays on this [\d.]+ GB card\.", result.ui["text"][1]
    )
    assert "warnings" not in result.ui and not (folders / "w6a8_cache").exists()
    assert error(result[0]) <= 1.1 * error(comfy.sd.load_diffusion_model_state_dict(stored("INT8")))
    assert kinds(result[0]) == {INT8} and ran_int8(result[0])


def test_without_a_gpu_an_int8_model_stays_as_it_is(folders, monkeypatch):
    monkeypatch.setattr(fit, "card_memory", lambda device: None)
    result = load(folders, stored("INT8"))
    assert result.ui["text"][1] == "Loaded as it is, because there is no GPU to fit." and kinds(result[0]) == {INT8}


@pytest.mark.parametrize("kind", ["FP8", "legacy FP8", "plain FP8"])
def test_an_fp8_model_that_fits_becomes_int8(folders, card, kind):
    card(100_000_000)
    result = load(folders, stored(kind))
    assert result.ui["text"][1].startswith("Quantized to INT8, because INT8 runs faster, and at")
    assert "warnings" not in result.ui and kinds(result[0]) == {INT8}
    in_stock = comfy.sd.load_diffusion_model(str(folders / "diffusion_models" / "a.safetensors"))
    assert error(result[0]) <= 1.15 * error(in_stock) and ran_int8(result[0])


@pytest.mark.parametrize("kind", ["INT8", "FP8", "plain FP8"])
def test_an_8_bit_model_that_does_not_fit_gets_6_bits_unless_the_user_says_otherwise(folders, card, kind):
    card(1_000_000)
    result = load(folders, stored(kind))
    assert re.match(r"Quantized to W6A8, because as INT8 it takes .* has room for 1\.00 MB", result.ui["text"][1])
    assert "warnings" not in result.ui and kinds(result[0]) == {W6A8} and error(result[0]) < 0.08
    assert kinds(load(folders, stored(kind), format="int8")[0]) == {INT8}


def test_the_card_must_have_room_for_a_lora_and_for_the_picture(folders, card):
    path = save(stored("INT8"), folders / "diffusion_models" / "a.safetensors")
    size = sum(tensor.nbytes for tensor in stored("INT8").values())
    card(size * 1.01)
    assert kinds(W6A8ModelLoader.execute(path.name)[0]) == {INT8}
    larger = W6A8ModelLoader.execute(path.name, output_size="1536x1024")
    assert kinds(larger[0]) == {W6A8} and "warnings" not in larger.ui
    card(size * 0.98)  # the model alone would still fit
    assert kinds(W6A8ModelLoader.execute(path.name)[0]) == {W6A8}


def test_format_and_a_size_override_it(folders, card):
    card(100_000_000)
    assert kinds(load(folders, stored("INT8"), format="w6a8")[0]) == {W6A8}
    assert W6A8 in kinds(load(folders, stored("INT8"), budget="3.6MB")[0])


def test_16_bits_and_gguf_get_6_bits_on_any_card(folders, card):
    card(100_000_000)
    write_gguf(folders / "diffusion_models" / "a.gguf", small("flux"))
    for result in (load(folders, small("flux")), W6A8ModelLoader.execute("a.gguf")):
        assert result.ui["text"][1].startswith("Quantized to W6A8, because it has 16 bits") and kinds(result[0]) == {
            W6A8
        }


def test_what_the_pack_made_or_has_fewer_bits_stays_on_any_card(folders, card, monkeypatch):
    source = save(small("flux"), folders / "flux.safetensors")
    assert convert(source, "-o", folders / "diffusion_models" / "made.safetensors", "--format", "int8") == 0
    card(1_000_000)
    monkeypatch.delattr(OwnFormat, "encode")
    for result in (W6A8ModelLoader.execute("made.safetensors"), load(folders, stored("NVFP4"))):
        assert result.ui["text"][1:] == ["Loaded as it is, because it is made by this pack, or has 6 bits or fewer."]


@pytest.mark.parametrize("kind", ["INT8", "plain FP8"])
def test_save_writes_no_more_than_was_loaded(folders, card, kind):
    card(100_000_000)
    model = load(folders, stored(kind))[0]
    saved = folders / "output" / W6A8Save.execute(model=model).ui["text"][0]
    assert saved.stat().st_size < 1.03 * (folders / "diffusion_models" / "a.safetensors").stat().st_size
    assert torch.equal(denoise(W6A8ModelLoader.execute(saved.name)[0]), denoise(model))


@pytest.mark.parametrize("kind", ["FP8", "legacy FP8", "plain FP8", "INT8", "FP8 in shards"])
def test_an_8_bit_text_encoder_stays_as_it_is(folders, monkeypatch, kind):
    state = stored(kind.removesuffix(" in shards"), "t5")
    path = save(state, folders / "text_encoders" / "t5.safetensors")
    name = "t5/model.safetensors.index.json" if "shards" in kind and sharded(path.with_suffix(""), state) else path.name
    monkeypatch.delattr(OwnFormat, "encode")
    result = W6A8TextEncoderLoader.execute(name, "stable_audio")
    assert result.ui["text"][1:] == ["Loaded as it is, because it has 8 bits, and runs briefly."]
    assert "warnings" not in result.ui

    weights = [module.weight for name, module in result[0].cond_stage_model.named_modules() if name.endswith(".wo")]
    assert len(weights) == 12 and all(isinstance(weight, QuantizedTensor) for weight in weights)
    options = {} if kind == "plain FP8" else {"quantization_metadata": {"mixed_ops": True}}  # as for a T5-XXL
    in_stock = comfy.sd.load_clip([str(path)], clip_type=comfy.sd.CLIPType.STABLE_AUDIO, model_options=options)
    assert relative_error(encode(result[0]), encode(in_stock)) < 0.005


def test_an_8_bit_encoder_that_comfyui_cannot_load_becomes_int8(folders):
    state = small("t5")
    for name in [name for name in state if "DenseReluDense" in name]:
        scales = state[name].abs().amax(1, keepdim=True).float() / 448
        state |= {name: (state[name] / scales).to(FP8), f"{name}_scale": scales}
    checkpoint(folders / "text_encoders" / "t5", state, {"quant_method": "fp8"})
    result = W6A8TextEncoderLoader.execute("t5/model.safetensors", "stable_audio")
    assert result.ui["text"][1] == "Quantized to INT8, because ComfyUI cannot load these 8 bits as they are."
    assert kinds(result[0]) == {INT8}


def test_the_parts_of_a_checkpoint_are_judged_apart(folders, card):
    parts = {"model.diffusion_model.": stored("FP8"), "text_encoders.t5xxl.transformer.": stored("FP8", "t5")}
    state = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.items()}
    source = open_source(save(state, folders / "a.safetensors"))
    card(1_000_000)
    choice = loader_auto.for_model(source, Options(), lambda: fit.room_for_file(source, ""))
    formats = make_plan(source, choice.options).formats(source)
    found = {prefix: {held.name for layer, held in formats.items() if layer.startswith(prefix)} for prefix in parts}
    assert list(found.values()) == [{W6A8.name}, {"float8_e4m3fn"}]


def test_the_checkpoint_loader_chooses_as_the_model_loader_does(folders, card):
    state = {f"model.diffusion_model.{name}": tensor for name, tensor in stored("INT8").items()}
    save(state, folders / "checkpoints" / "a.safetensors")
    card(100_000_000)
    assert kinds(W6A8CheckpointLoader.execute("a.safetensors")[0]) == {INT8}
