"""Save writes what the other nodes show, and the loaders and Inspect agree with the file."""

import json
import re
from collections import Counter
from datetime import datetime

import pytest
import torch
from safetensors.torch import load_file
from source_support import comfy_layer, under
from support import convert, header_of, needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.sd
from host_support import flux_lora, mixed_model, ran_int8, run, sample, six_bit_layers, small, stock_model
from live_server import serve

from comfy_w6a8.nodes.definitions.inspection import W6A8Inspect
from comfy_w6a8.nodes.definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host.output_names import with_date
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import INT8, W4A8, W6A8, dense_weight, marker_tensor
from comfy_w6a8.ops.sizes import human_size
from comfy_w6a8.ops.sources import open_source
from testbed.random_models import clip_module, randomise, wan_module

pytestmark = pytest.mark.usefixtures("folders")
LAYER = "double_blocks.0.img_attn.qkv"


def saved(folders, **inputs):
    (name,) = run(W6A8Save, **inputs)["text"]
    return folders / "output" / name


def formats_of(model):
    return Counter(layer.format.name for layer in six_bit_layers(model).values())


def record_of(path):
    return json.loads(header_of(path)["comfy_w6a8"])


def inspected(model):
    return W6A8Inspect.execute(model=model).ui["w6a8"][0]


@pytest.mark.parametrize(("name", "held"), [("int8", INT8.name), ("w6a8", W6A8.name), ("w4a8", W4A8.name)])
def test_a_uniform_model_is_saved_and_loaded_as_it_is(folders, name, held):
    save(small("flux"), folders / "diffusion_models" / "a.safetensors")
    model = run(W6A8QuantizeModel, model=stock_model(), format=name)
    expected, path = sample(model), saved(folders, model=model)
    assert set(formats_of(model)) == {held} and ran_int8(model)
    assert record_of(path)["options"]["format"] == name and convert("--verify", path) == 0
    result = W6A8ModelLoader.execute(unet_name=path.name)
    assert "left as they are" in result.ui["text"][0] and torch.equal(sample(result.args[0]), expected)
    assert torch.equal(sample(run(W6A8ModelLoader, unet_name="a.safetensors", format=name)), expected)


def test_the_loader_says_what_it_did_with_another_converters_int8(folders):
    state = small("flux")
    state |= under(LAYER, comfy_layer("int8 convrot", state[f"{LAYER}.weight"])[0])
    save(state, folders / "diffusion_models" / "a.safetensors")
    result = W6A8ModelLoader.execute(unet_name="a.safetensors")
    assert set(formats_of(result.args[0])) == {W6A8.name}
    assert "1 requantized from INT8 convrot" in result.ui["text"][0]
    result = W6A8ModelLoader.execute(unet_name="a.safetensors", format="int8")
    assert (
        formats_of(result.args[0]) == {INT8.name: 1} and "(1 INT8 convrot) and left as they are" in result.ui["text"][0]
    )
    path = saved(folders, model=result.args[0])
    assert torch.equal(load_file(path)[f"{LAYER}.weight"], state[f"{LAYER}.weight"])
    assert (record_of(path)["source_precision"], record_of(path)["options"]) == ("bfloat16", {})


def test_a_six_bit_layer_labelled_as_four_reaches_the_host_under_its_true_label(folders):
    state = load_file(saved(folders, model=stock_model()))
    state[f"{LAYER}.comfy_quant"] = marker_tensor({"format": W4A8.name})
    mapped = {name: entry.read() for name, entry in open_source(save(state, folders / "a.safetensors")).tensors.items()}
    assert json.loads(mapped[f"{LAYER}.comfy_quant"].numpy().tobytes())["format"] == W6A8.name


def test_a_budget_that_leaves_every_layer_is_saved_so(folders):
    result = W6A8QuantizeModel.execute(model=stock_model(), budget="1GB", keep="txt_mlp")
    assert ": 0 of " in result.ui["text"][0]
    path = saved(folders, model=result.args[0])
    torch.testing.assert_close(load_file(path), small("flux"), rtol=0, atol=0)
    assert record_of(path)["options"].items() >= {"budget": 10**9, "keep": "txt_mlp"}.items()
    assert formats_of(run(W6A8QuantizeModel, model=result.args[0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_sizes_and_precision_are_the_sources_everywhere(folders, dtype):
    state = {name: tensor.to(dtype) for name, tensor in small("wan").items()}
    state["head.modulation"] = state["head.modulation"].float()
    source = save(state, folders / "diffusion_models" / "wan.safetensors")
    assert convert(source, "-o", source.with_name("cli.safetensors")) == 0
    wanted = load_file(source.with_name("cli.safetensors"))
    sizes = [sum(tensor.nbytes for tensor in tensors.values()) for tensors in (state, wanted)]
    loaded = W6A8ModelLoader.execute(unet_name=source.name)
    quantized = W6A8QuantizeModel.execute(model=comfy.sd.load_diffusion_model(str(source)))
    assert all(" to ".join(map(human_size, sizes)) in result.ui["text"][0] for result in (loaded, quantized))
    for model in (loaded.args[0], quantized.args[0], run(W6A8ModelLoader, unet_name="cli.safetensors")):
        report, path = inspected(model), saved(folders, model=model)
        assert [report["bytes_before"], report["bytes"]] == sizes
        assert {n: t.dtype for n, t in load_file(path).items()} == {n: t.dtype for n, t in wanted.items()}
        assert (record_of(path)["source"], record_of(path)["source_bytes"]) == (source.name, sizes[0])


def test_inspect_shows_the_record_of_a_file_and_save_keeps_it(folders):
    source = save(under("model.diffusion_model", small("flux")), folders / "original.safetensors")
    path = folders / "diffusion_models" / "a.safetensors"
    assert convert(source, "-o", path, "--group-size", 32) == 0
    model, made = run(W6A8ModelLoader, unet_name=path.name), record_of(path)
    result = W6A8Inspect.execute(model=model)
    errors = {row["layer"]: row["error"] for row in result.ui["w6a8"][0]["layers"] if row["quantized"]}
    assert (
        under("model.diffusion_model", {n: torch.tensor(e) for n, e in errors.items()}).keys()
        == made["weight_errors"].keys()
    )
    assert errors[LAYER] == made["weight_errors"][f"model.diffusion_model.{LAYER}"]
    assert "original.safetensors (bfloat16" in result.args[0] and made["source_sha256"][0] in result.args[0]
    assert "Calibration: none" in result.ui["text"]
    again = record_of(saved(folders, model=model))
    assert (again["weight_errors"], again["options"], again["source_sha256"]) == (
        errors,
        made["options"],
        made["source_sha256"],
    )
    patched = record_of(saved(folders, model=comfy.sd.load_lora_for_models(model, None, flux_lora(), 1, 0)[0]))
    assert patched["merged_patches"] == len(errors) and not patched["source_sha256"]


@pytest.mark.parametrize("quantize_first", [False, True])
def test_a_weak_lora_survives_in_each_layers_own_format(folders, quantize_first):
    def weights(path):
        source = open_source(path)
        dense = {layer: dense_weight(layer, source.by_layer()[layer]).read().float() for layer in source.stored}
        return dense, {layer: stored.format.name for layer, stored in source.stored.items()}

    model, lora = mixed_model(), flux_lora(share=0.004)
    patched = comfy.sd.load_lora_for_models(model, None, lora, 1, 0)[0]
    patched = run(W6A8QuantizeModel, model=patched) if quantize_first else patched
    (before, formats), (after, formats_after) = (weights(saved(folders, model=m)) for m in (model, patched))
    assert formats_after == formats
    kept, whole = Counter(), Counter()
    for layer, name in formats.items():
        up, down = (lora[f"diffusion_model.{layer}.lora_{part}.weight"].float() for part in ("up", "down"))
        kept[name] += float(((after[layer] - before[layer]) * (up @ down / 2)).sum())
        whole[name] += float((up @ down / 2).square().sum())
    assert {name: kept[name] / whole[name] for name in whole} == pytest.approx(dict.fromkeys(whole, 1), abs=0.15)


def test_it_says_that_a_loras_attention_setting_is_not_saved(folders, warnings_said):
    model = run(W6A8QuantizeModel, model=stock_model())
    saved(folders, model=model)
    assert not any("attention" in said for said in warnings_said())

    model.add_object_patch("diffusion_model.double_blocks.0.comfy_attention", torch.nn.Module())  # as 0.42 does
    saved(folders, model=model)
    assert "attention kernels is not saved" in warnings_said()[-1]


def test_save_runs_again_only_once_its_file_has_gone(folders):
    def fingerprints():
        return [W6A8Save.fingerprint_inputs(filename_prefix=prefix) for prefix in ("gone", None)]

    first = fingerprints()
    path = saved(folders, model=stock_model(), filename_prefix="gone")
    assert fingerprints() == first
    path.unlink()
    second = fingerprints()
    assert all(new != old for new, old in zip(second, first, strict=True))
    assert saved(folders, model=stock_model(), filename_prefix="gone").exists() and fingerprints() == second


def test_deleting_an_older_file_does_not_save_the_present_model_twice(folders):
    first, second = stock_model(), stock_model("wan")
    old, new = (saved(folders, model=model, filename_prefix="both") for model in (first, second))
    old.unlink()
    assert saved(folders, model=second, filename_prefix="both") == new and list(new.parent.iterdir()) == [new]
    assert saved(folders, model=first, filename_prefix="both").name == "both_00003_.safetensors"


@pytest.mark.parametrize(
    ("prefix", "expected"),
    [
        ("%date:yyyy-MM-dd%/flux", "2031-03-07/flux"),
        ("a_%date:yyMMdd_hhmmss%_%date:d.M.yyyy h-m-s%", "a_310307_140509_7.3.2031 14-5-9"),
        ("my model 100% %year%", "my model 100% %year%"),
    ],
)
def test_dates_are_written_as_in_comfyuis_page(prefix, expected):
    assert with_date(prefix, datetime(2031, 3, 7, 14, 5, 9)) == expected


def test_a_prefix_takes_the_variables_of_comfyuis_save_nodes(folders):
    path = saved(folders, model=stock_model(), filename_prefix="%date:yyyy-MM-dd%/%year%_flux")
    assert re.fullmatch(r"(20\d\d)-\d\d-\d\d/\1_flux_00001_\.safetensors", "/".join(path.parts[-2:]))
    with pytest.raises(W6A8Error, match=r"'\d\d:\d\d' cannot be a file name"):
        saved(folders, model=stock_model(), filename_prefix="%date:hh:mm%")


@pytest.mark.slow
def test_a_server_lists_the_saved_file_and_saves_again_after_it_was_deleted(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("comfyui")) as server:
        save(small("wan"), server.base / "models" / "diffusion_models" / "a.safetensors")
        graph = {
            "model": ("W6A8ModelLoader", {"unet_name": "a.safetensors"}),
            "save": ("W6A8Save", {"model": ["model", 0], "filename_prefix": "mine"}),
        }

        def listing():
            found = {name: server.request(f"/object_info/{name}")[name] for name in ("UNETLoader", "W6A8ModelLoader")}
            return [name for name, node in found.items() if "mine_00001_.safetensors" in str(node["input"])]

        for _ in ("saved", "deleted and saved again"):
            assert not listing()
            server.run(**graph)
            server.run(**graph)
            assert listing() == ["UNETLoader", "W6A8ModelLoader"]
            (path,) = (server.base / "output" / "diffusion_models").iterdir()
            path.unlink()


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_including_every_layer_gives_a_file_that_runs(folders, kind):
    source = save(small(kind), folders / "a.safetensors")
    assert convert(source, "-o", folders / "diffusion_models" / "all.safetensors", "--include", ".*") == 0
    model = run(W6A8ModelLoader, unet_name="all.safetensors")
    assert len(six_bit_layers(model)) > len(six_bit_layers(run(W6A8QuantizeModel, model=stock_model(kind))))
    assert relative_error(sample(model), sample(stock_model(kind))) < 0.08


@pytest.mark.parametrize(("name", "bound"), [("int8", 0.02), ("w4a8", 0.15)])
def test_stock_comfyui_loads_a_file_that_names_it_as_new_enough(folders, name, bound):
    state = randomise(wan_module(ffn_dim=640), torch.bfloat16)
    assert convert(save(state, folders / "a.safetensors"), "-o", folders / "b.safetensors", "--format", name) == 0
    assert record_of(folders / "b.safetensors")["oldest_comfyui"] == "0.33.0"
    model = comfy.sd.load_diffusion_model(str(folders / "b.safetensors"))
    assert relative_error(sample(model), sample(comfy.sd.load_diffusion_model_state_dict(state))) < bound


def small_vae():
    from comfy.taesd.taesd import TAESD

    return comfy.sd.VAE(randomise(TAESD(latent_channels=16), torch.half))


def test_a_checkpoint_of_a_model_and_a_vae(folders):
    model, vae, latent = run(W6A8QuantizeModel, model=stock_model()), small_vae(), torch.randn(1, 16, 4, 4)
    with pytest.raises(W6A8Error, match="Connect the model too"):
        run(W6A8Save, vae=vae)
    path = saved(folders, model=model, vae=vae)
    assert path.parent.name == "checkpoints" and convert("--verify", path) == 0
    is_rounded = vae.vae_dtype != torch.float32 and not vae.patcher.is_dynamic()  # by ComfyUI, as it loads
    held = vae.vae_dtype if is_rounded else torch.half
    assert {t.dtype for name, t in load_file(path).items() if name.startswith("vae.") and t.dim()} == {held}
    loaded, _, decoder = run(W6A8CheckpointLoader, ckpt_name=path.name)
    assert torch.equal(sample(loaded), sample(model)) and torch.equal(decoder.decode(latent), vae.decode(latent))


@pytest.mark.slow
def test_a_checkpoint_with_text_encoders(folders):
    encoders = [randomise(clip_module(), torch.half)]
    clip = comfy.sd.load_text_encoder_state_dicts(encoders)
    clip = run(W6A8QuantizeTextEncoder, clip=clip, keep=r"layers\.(?!0\.)")
    path = saved(folders, model=run(W6A8QuantizeModel, model=stock_model(), format="int8"), clip=clip, vae=small_vae())
    state, name = load_file(path), "text_model.encoder.layers.0.mlp.fc1.weight"
    wanted = six_bit_layers(clip)[f"clip_l.transformer.{name.removesuffix('.weight')}"].weight.dequantize()
    assert relative_error(state[f"text_encoders.clip_l.transformer.{name}"], wanted.cpu()) < 0.003
    assert not [key for key in state if key.startswith("text_encoders.") and key.endswith("comfy_quant")]
    assert record_of(path)["oldest_comfyui"] == "0.33.0"
    model, loaded, _, _ = comfy.sd.load_checkpoint_guess_config(str(path))
    assert relative_error(sample(model), sample(stock_model())) < 0.03
    assert relative_error(loaded.cond_stage_model.clip_l.transformer.state_dict()[name], wanted.cpu()) < 0.003


@pytest.mark.slow
def test_a_checkpoint_keeps_a_quantized_t5_and_its_errors(folders):
    clip = comfy.sd.load_text_encoder_state_dicts([small("t5")], clip_type=comfy.sd.CLIPType.STABLE_AUDIO)
    clip = run(W6A8QuantizeTextEncoder, clip=clip, keep=r"block\.(?!0\.)")
    path = saved(folders, model=stock_model(), clip=clip, vae=small_vae())
    layers = {f"text_encoders.{name}" for name in six_bit_layers(clip)}
    errors = record_of(path)["weight_errors"] | record_of(path).get("output_errors", {})  # a GPU calibrates it
    assert layers < open_source(path).stored.keys() == errors.keys()
    assert record_of(path)["oldest_comfyui"] == "" and convert("--verify", path) == 0


def test_save_names_the_loader_and_the_oldest_stock_one():
    (advice,) = run(W6A8Save, model=stock_model())["advice"]
    assert advice.startswith("Load w6a8_00001_.safetensors with Load Diffusion Model (W6A8).")
    assert "The stock loader opens it from ComfyUI 0.38.0 on" in advice
