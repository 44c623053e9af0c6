import random
import types

import pytest
import torch
from support import needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.lora
import comfy.sd
from host_support import (
    denoise,
    encode,
    flux_lora,
    load,
    mixed_model,
    ran_int8,
    reference_model,
    run,
    sample,
    six_bit_layers,
    small,
    stock_model,
)

from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader, W6A8TextEncoderLoader
from comfy_w6a8.nodes.definitions.lora_loader import W6A8LoraLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.loading.lora_files import load_lora
from comfy_w6a8.nodes.lora import merge
from comfy_w6a8.nodes.patches.model_patcher import branches_of
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.quantize import quantizer
from comfy_w6a8.ops.tensor import layout
from testbed.flux import with_branches, with_stock_lora
from testbed.random_models import random_lora

pytestmark = pytest.mark.usefixtures("folders")
QKV = "diffusion_model.double_blocks.0.img_attn.qkv"  # 768 x 256


@pytest.fixture
def model(folders):
    return run(W6A8QuantizeModel, model=stock_model(), group_size="32")


@pytest.fixture(params=["uniform", "mixed"])
def any_model(request, folders):
    return request.getfixturevalue("model") if request.param == "uniform" else mixed_model()


def noise(*shape):
    return torch.randn(shape) * 0.1


def pair(layer, n=768, k=256, up="lora_up.weight", down="lora_down.weight", rank=3):
    return {f"{layer}.{up}": noise(n, rank), f"{layer}.{down}": noise(rank, k)}


def full_lokr(layer, n):
    return {f"{layer}.lokr_w1": torch.randn(4, 4), f"{layer}.lokr_w2": noise(n // 4, 64)}


def acting_weight(patched):
    """What the layer QKV multiplies by, read off its outputs with unrounded activations."""
    load(patched)
    layer = patched.model.get_submodule(QKV)
    layer._full_precision_mm = True
    x = torch.eye(257, 256, device=patched.load_device)
    out = layer(x)
    layer._full_precision_mm = False
    return (out[:256] - out[256]).t().cpu()


def merged_by_comfyui(patched):
    layer = patched.model.get_submodule(QKV)
    dense = layer.patched.unpatched(layer).to("cpu", torch.float32).dequantize()
    return comfy.lora.calculate_weight(patched.patches[f"{QKV}.weight"], dense, QKV)


def saved_and_loaded(model):
    return run(W6A8ModelLoader, unet_name=run(W6A8Save, model=model)["text"][0].partition("/")[2])


def held(model):
    """The bytes and sizes of every 6-bit weight."""
    packed = [layout.unwrap(layer.weight) for layer in six_bit_layers(model).values()]
    return [[part.cpu().numpy().tobytes() if torch.is_tensor(part) else part for part in p] for p in packed]


@pytest.mark.parametrize("kind", ["lora", "lokr", "dora"])
def test_the_stock_loader_adds_no_error(any_model, kind):
    def error(ours, dense):
        # Many tokens, or the ratio is mostly chance.
        inputs = {"x": torch.randn(1, 16, 32, 32, generator=torch.Generator().manual_seed(0)).to(ours.load_device)}
        return relative_error(denoise(ours, **inputs), denoise(dense, **inputs))

    model, dense, lora = any_model, reference_model(), flux_lora(0.05, kind=kind)
    without, reference = error(model, dense), with_stock_lora(dense, lora)
    assert relative_error(denoise(dense), denoise(reference)) > 0.02
    assert error(with_stock_lora(model, lora), reference) < 1.05 * without


@pytest.mark.parametrize("add", [with_branches, with_stock_lora])
def test_add_offload_reload_and_remove(model, add):
    first, before = denoise(model), held(model)
    patched = add(model, flux_lora())
    changed = denoise(patched)
    assert not torch.equal(changed, first)
    assert {(layer.format.group_size, layer.format.rotation) for layer in six_bit_layers(model).values()} == {(32, 256)}
    assert held(model) == before
    denoise(patched, resident=0)
    compat.unload(patched)
    assert torch.equal(denoise(patched), changed)
    assert torch.equal(denoise(model), first)
    assert held(model) == before and ran_int8(model)


def test_a_weak_lora_does_the_same_wherever_the_weights_are(model):
    dense, lora = stock_model(), flux_lora(0.01)
    # 1% is below BF16's own rounding of the output, so the change is taken from a stronger LoRA and scaled.
    wanted = (denoise(with_stock_lora(dense, lora, 10)) - denoise(dense)) / 10
    patched = with_branches(model, lora)
    changes = [denoise(patched, resident) - denoise(model, resident) for resident in (1, 0.5, 0)]
    assert torch.equal(changes[0], changes[1]) and torch.equal(changes[0], changes[2])
    assert float((changes[0] * wanted).sum() / wanted.square().sum()) == pytest.approx(1, abs=0.15)
    assert ran_int8(model)


@pytest.mark.parametrize("resident", [0.5, 0])
def test_a_stock_lora_stays_on_int8_when_offloaded(model, resident):
    patched = with_stock_lora(model, flux_lora(0.2))
    expected = denoise(patched)
    assert relative_error(denoise(patched, resident), expected) < 0.1 * relative_error(denoise(model), expected)
    assert ran_int8(model)


def test_four_loras_are_one_branch(model):
    dense, stacked, loras = stock_model(), model, [flux_lora(0.2, 4, seed) for seed in range(4)]
    for lora in loras:
        stacked = with_branches(stacked, lora)
    result = denoise(stacked)
    assert {item.rank for item in branches_of(stacked).values()} == {16}
    assert {layer.calls.total() for layer in six_bit_layers(model).values()} == {1}
    errors = []
    for left_out in (None, 0, 1, 2, 3):
        reference = dense
        for index, lora in enumerate(loras):
            reference = reference if index == left_out else with_stock_lora(reference, lora)
        errors.append(relative_error(result, denoise(reference)))
    assert errors[0] < 0.25 * min(errors[1:])


def test_another_strength_requantizes_and_reloads_nothing(model, monkeypatch):
    monkeypatch.setattr(quantizer, "quantize", None)
    lora = flux_lora(0.2)
    weak, strong = with_branches(model, lora, 0.5), with_branches(model, lora, 1.0)
    first = denoise(weak)
    weight = model.model.get_submodule(QKV).weight
    assert not torch.equal(denoise(strong), first)
    assert model.model.get_submodule(QKV).weight is weight
    assert torch.equal(denoise(weak), first)


def test_the_branch_is_counted_and_goes_where_its_layer_goes(model):
    patched, layers = with_branches(model, flux_lora(rank=32)), six_bit_layers(model).values()
    extra = sum(32 * sum(layer.weight.shape) * layer.weight.dtype.itemsize for layer in layers)
    extra += sum(32 * layer.in_features for layer in layers) if model.load_device.type == "cuda" else 0
    assert patched.model_size() == patched.clone().model_size() == model.model_size() + extra
    for resident in (1, 0.5, 0):
        denoise(patched, resident)
        for layer in layers:
            place = patched.load_device if compat.is_paged(layer) else layer.weight.device  # this LoRA is small
            assert layer.state_dict()["branch_0"].device == place
        if resident == 1 and not patched.is_dynamic():
            assert patched.loaded_size() == pytest.approx(patched.model_size(), rel=1e-3)
    assert patched.loaded_size() < 0.01 * patched.model_size()  # so unloading counted the branches too
    assert not any("branch" in key for key in patched.model_state_dict())
    sample(patched)
    compat.unload(patched)
    assert not any("branch_0" in layer.state_dict() for layer in layers)


SLICED = "transformer.transformer_blocks.0.attn"
AS_BRANCHES = {
    "kohya": lambda: pair("lora_unet_double_blocks_0_img_attn_qkv") | {
        "lora_unet_double_blocks_0_img_attn_qkv.alpha": torch.tensor(1.5)
    },
    "PEFT in FP16": lambda: {k: v.half() for k, v in pair(QKV, up="lora_B.weight", down="lora_A.weight").items()},
    "diffusers q and v": lambda: pair(f"{SLICED}.to_q", 256) | pair(f"{SLICED}.to_v", 256, rank=5),
    "1 x 1 convolution": lambda: {key: value[..., None, None] for key, value in pair(QKV).items()},
    "LoHa": lambda: pair(QKV, up="hada_w1_a", down="hada_w1_b") | pair(QKV, up="hada_w2_a", down="hada_w2_b") | {
        f"{QKV}.alpha": torch.tensor(60.0)
    },
    "LoKr": lambda: pair(QKV, 96, 64, "lokr_w2_a", "lokr_w2_b") | {
        f"{QKV}.lokr_w1": torch.randn(8, 4), f"{QKV}.alpha": torch.tensor(2.0)
    },
    "LoKr of a small matrix": lambda: pair(QKV, 96, 64, "lokr_w1_a", "lokr_w1_b") | {
        f"{QKV}.lokr_w2": torch.randn(8, 4), f"{QKV}.alpha": torch.tensor(2.0)
    },
    "LoKr with full factors": lambda: full_lokr(QKV, 768),
    "LoKr on a slice": lambda: full_lokr(f"{SLICED}.to_k", 256),
    "DoRA of rows": lambda: pair(QKV) | {f"{QKV}.dora_scale": torch.rand(768, 1) + 1},
    "DoRA of columns": lambda: pair(QKV) | {f"{QKV}.dora_scale": torch.rand(1, 256) + 1},
    "DoRA on a slice": lambda: pair(f"{SLICED}.to_v", 256) | {f"{SLICED}.to_v.dora_scale": torch.rand(256, 1) + 1},
    "LoKr with DoRA": lambda: full_lokr(QKV, 768) | {f"{QKV}.dora_scale": torch.rand(1, 256) + 1},
}  # fmt: skip


@pytest.mark.parametrize("style", AS_BRANCHES)
def test_a_branch_is_the_change_that_comfyui_would_merge(model, style):
    before = held(model)
    patched, _, outcome = load_lora(model, None, AS_BRANCHES[style](), -0.7, 0)
    assert outcome.branched == {f"{QKV}.weight"} and len(outcome.lines()) == 1
    plain, wanted = acting_weight(model), merged_by_comfyui(patched)
    assert relative_error(acting_weight(patched) - plain, wanted - plain) < 0.01
    assert held(model) == before

    layer, x = model.model.get_submodule(QKV), torch.randn(2, 9, 256).to(model.load_device, torch.bfloat16)
    assert relative_error(layer(x).cpu() - layer.bias.cpu(), x.cpu().float() @ wanted.t()) < 0.02


@pytest.mark.parametrize("seed", range(6))
def test_any_stack_keeps_its_order_and_its_model_strengths(model, seed):
    chance, patched = random.Random(seed), model.clone()
    key_map = comfy.lora.model_lora_keys_unet(model.model, {})
    for style in chance.sample(list(AS_BRANCHES), 4):
        loaded = comfy.lora.load_lora(AS_BRANCHES[style](), key_map)
        patched.add_patches(loaded, chance.choice([1.0, 0.6, -0.4]), chance.choice([1.0, 1.0, 0.7]))
    patched.add_patches({f"{QKV}.weight": (None,)}, 0.0, 1.2)  # as the attention multiply nodes do
    assert relative_error(acting_weight(patched), merged_by_comfyui(patched)) < 0.005
    assert not branches_of(patched)[f"{QKV}.weight"].merge


@pytest.mark.parametrize("alpha", [{}, {f"{QKV}.alpha": torch.tensor(1.0)}])
@pytest.mark.parametrize("add", [with_branches, with_stock_lora])
def test_a_layer_pruned_to_rank_0_changes_nothing(any_model, add, alpha):
    other = pair("diffusion_model.double_blocks.0.img_attn.proj", 256)
    assert torch.equal(denoise(add(any_model, other | pair(QKV, rank=0) | alpha)), denoise(add(any_model, other)))


def test_what_must_be_merged_is_merged_once_wherever_the_layer_is(any_model, monkeypatch):
    first, merges = denoise(any_model), []
    monkeypatch.setattr(merge, "merged", lambda *a, stock=merge.merged: merges.append(a) or stock(*a))
    patched = with_stock_lora(any_model, MERGED["full weights"]())
    expected = denoise(patched)
    assert relative_error(first, expected) > 0.05
    for resident in (0.5, 0, 0):
        assert torch.equal(denoise(patched, resident), expected)
        assert torch.equal(denoise(any_model, resident), first)
    denoise(with_stock_lora(patched, pair(QKV)))
    assert len(merges) == 1 and ran_int8(any_model)


def test_a_setting_in_a_lora_goes_to_the_host_as_it_is(model, monkeypatch):
    """ComfyUI 0.33 has no such keys, so this one is added to what it reads, and it is the host that turns it down."""
    config = {"diffusion_model.double_blocks.0.comfy_attention.config": ("config", ({"attention": "sol"},))}
    read, add, offered = comfy.lora.load_lora, comfy.model_patcher.ModelPatcher.add_patches, {}
    monkeypatch.setattr(comfy.lora, "load_lora", lambda *a, **k: read(*a, **k) | config)
    monkeypatch.setattr(
        comfy.model_patcher.ModelPatcher, "add_patches", lambda self, p, *a: offered.update(p) or add(self, p, *a)
    )
    monkeypatch.setattr(
        model.model.diffusion_model.double_blocks[0], "comfy_attention", types.SimpleNamespace(config={}), False
    )
    outcome = load_lora(model, None, pair(QKV), 1, 0)[2]
    assert config.items() <= offered.items() and outcome.unmatched == set(config)


MERGED = {
    "OFT": lambda: {f"{QKV}.oft_blocks": noise(48, 16, 16)},
    "full weights": lambda: {f"{QKV}.diff": noise(768, 256)},
    "LoHa of high rank": lambda: (
        pair(QKV, up="hada_w1_a", down="hada_w1_b", rank=9) | pair(QKV, up="hada_w2_a", down="hada_w2_b", rank=9)
    ),
}


@pytest.mark.parametrize("reason", MERGED)
def test_the_rest_is_merged_in_order_and_named(model, reason):
    before, lora, after = {k: v * 2 for k, v in pair(QKV).items()}, MERGED[reason](), pair(QKV)
    patched, _, outcome = load_lora(with_branches(model, before), None, lora, 1, 0)
    assert outcome.lines()[1] == f"Merged and quantized again, because of {reason} (1): {QKV}.weight"
    dense = reference_model()
    expected = denoise(with_stock_lora(with_stock_lora(with_stock_lora(dense, before), lora), after))
    assert relative_error(denoise(with_branches(patched, after)), expected) < 1.5 * relative_error(
        denoise(model), denoise(dense)
    )
    assert ran_int8(model)


@pytest.mark.parametrize("resident", [1, 0])
def test_biases_norms_and_dense_layers_are_patched_as_usual(model, resident):
    lora = pair(QKV) | pair("diffusion_model.img_in", 256, 64) | {f"{QKV}.diff_b": noise(768) * 5}
    lora["diffusion_model.double_blocks.0.img_attn.norm.key_norm.diff"] = noise(128) * 5
    patched, _, outcome = load_lora(model, None, lora, 1, 0)
    assert outcome.lines() == ["LoRA applied to 3 layers at strength 1."]
    expected = denoise(with_stock_lora(stock_model(), lora))
    assert relative_error(denoise(patched, resident), expected) < 0.2 * relative_error(denoise(model), expected)
    assert ran_int8(model)


def test_the_node_reports_what_does_not_match(model, folders, warnings_said):
    lora = pair(QKV) | pair("diffusion_model.double_blocks.0.img_mlp.0", 512) | pair("lora_te_<b>x")
    save(lora, folders / "loras" / "a.safetensors", {"ss_output_name": "a"})
    result = W6A8LoraLoader.execute("a.safetensors", model=model)
    assert result.ui["warnings"] == [
        "Skipped, because the shape differs (1): diffusion_model.double_blocks.0.img_mlp.0.weight",
        "Keys that match nothing (2): lora_te_<b>x.lora_down.weight, lora_te_<b>x.lora_up.weight",
    ]
    assert sum("a.safetensors" in warning for warning in warnings_said()) == 2
    assert list(branches_of(result.args[0])) == [f"{QKV}.weight"] and not branches_of(model)
    assert result.args[0].get_attachment("lora_metadata") == {"ss_output_name": "a"}
    assert run(W6A8LoraLoader, lora_name="a.safetensors", model=model, strength_model=0)[0] is model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: pair("other"), "none of its keys, such as 'other.lora_down.weight', matches"),
        (lambda: pair(QKV, 512), f"layer {QKV}.weight: it is for a weight of another shape"),
        (lambda: pair(QKV) | {f"{QKV}.lora_up.weight": noise(768, 4)}, "layer .*: it is for a weight of another shape"),
        (lambda: {f"{QKV}.lora_up.weight": noise(768, 3)}, "its tensor .*lora_down.weight' is missing"),
        (lambda: b"<!DOCTYPE html>", "it cannot be read"),
        (lambda: b"", "it cannot be read"),
    ],
)
def test_a_lora_that_would_do_nothing_is_refused(model, folders, content, message):
    path, content = folders / "loras" / "bad.safetensors", content()
    path.write_bytes(content) if isinstance(content, bytes) else save(content, path)
    with pytest.raises(W6A8Error, match=f"bad.safetensors: {message}"):
        run(W6A8LoraLoader, lora_name=path.name, model=model)


def test_lora_quantize_save_load():
    dense, lora = stock_model(), flux_lora(0.2)
    model = run(W6A8QuantizeModel, model=with_branches(dense, lora))
    result = sample(model)
    assert not model.patches and not branches_of(model)
    assert relative_error(result, sample(with_stock_lora(dense, lora))) < 0.2 * relative_error(result, sample(dense))
    assert torch.equal(sample(saved_and_loaded(model)), result)


@pytest.mark.parametrize("step", ["save", "quantize", "apply"])
def test_no_node_drops_a_branch(model, step, warnings_said):
    patched = with_branches(model, flux_lora(0.2))
    expected = denoise(patched)
    if step == "apply":
        result = run(W6A8Apply, model=patched)[0]
        assert torch.equal(denoise(result), expected) and result.model_size() == patched.model_size()
    else:
        result = saved_and_loaded(patched) if step == "save" else run(W6A8QuantizeModel, model=patched)
        assert not branches_of(result) and not result.patches
        assert relative_error(denoise(result), expected) < 0.2 * relative_error(denoise(model), expected)
    assert any("saved into quantized weights" in warning for warning in warnings_said()) == (step == "save")
    assert torch.equal(denoise(patched), expected)


@pytest.mark.slow
def test_a_text_encoder_with_a_lora_resident_offloaded_and_saved(folders):
    from comfy_extras.nodes_model_merging import CLIPSave

    state = {name: weight / 8 if name.endswith(".q.weight") else weight for name, weight in small("t5").items()}
    path = save(state, folders / "text_encoders" / "t5.safetensors")
    layers = {f"text_encoders.t5base.transformer.{k[:-7]}": v for k, v in state.items() if k.endswith(".wo.weight")}
    lora = random_lora(layers, 4, 0.3)
    save(lora, folders / "loras" / "a.safetensors")
    dense = comfy.sd.load_clip([str(path)], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)
    expected = encode(comfy.sd.load_lora_for_models(None, dense, lora, 0, 1)[1])
    plain = run(W6A8TextEncoderLoader, clip_name=path.name, type="stable_audio")
    clip = run(W6A8LoraLoader, lora_name="a.safetensors", clip=plain)[1]
    result, effect = encode(clip), relative_error(encode(plain), expected)
    assert relative_error(result, expected) < 0.25 * effect

    dtypes = set()
    next(iter(six_bit_layers(clip).values())).register_forward_pre_hook(lambda _, inputs: dtypes.add(inputs[0].dtype))
    for resident in (0.5, 0):
        load(clip.patcher, resident)
        offloaded = clip.cond_stage_model.encode_token_weights(clip.tokenize("a red fox in deep snow"))[0]
        assert torch.equal(offloaded, result)
    assert dtypes == {torch.float32} and ran_int8(clip)

    CLIPSave().save(clip, "clip/stock")
    again = run(W6A8TextEncoderLoader, clip_name="stock_t5base_00001_.safetensors", type="stable_audio")
    assert relative_error(encode(again), result) < 0.25 * effect
