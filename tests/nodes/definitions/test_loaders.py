"""The notes on the node, and text encoder files that do or do not go together."""

import io
import re

import pytest
import sentencepiece
import torch
from support import convert, needs_host, save

from testbed.metrics import relative_error

needs_host()

from dataclasses import replace

import comfy.sd
import comfy.text_encoders.llama
from host_support import encode, ran_int8, run, six_bit_layers, small

from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader, W6A8TextEncoderLoader
from comfy_w6a8.nodes.host import compat, text_encoder_types
from comfy_w6a8.nodes.loading import reading, text_encoder_check
from comfy_w6a8.nodes.loading.conversions import options_from
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.formats import Entry, OwnFormat, Spec
from comfy_w6a8.ops.planning.planner import size_range
from comfy_w6a8.ops.sources import Source, open_source
from testbed import ROOT, released_shapes
from testbed.random_models import clip_module, on_meta, randomise, t5_module

pytestmark = pytest.mark.usefixtures("folders")


@pytest.fixture
def flux(folders):
    return save(small("flux"), folders / "diffusion_models" / "flux.safetensors")


def load(**inputs):
    return W6A8ModelLoader.execute(**{"unet_name": "flux.safetensors"} | inputs)


def test_a_pattern_that_matches_nothing_is_on_the_node_at_every_run(flux):
    for _ in range(2):
        (warning,) = load(keep="atention").ui["warnings"]
        assert warning.startswith("flux.safetensors: The keep pattern 'atention' matches no layer. Did you mean")
    assert "warnings" not in load(keep="attn").ui


def test_the_examples_of_the_help_page_do_what_it_says(flux):
    page = (ROOT / "web" / "docs" / "W6A8ModelLoader.md").read_text(encoding="utf-8")
    keep, include = (re.search(rf"- `{name}`:[^`]*`(.+?)`", page)[1] for name in ("keep", "include"))
    results = (W6A8ModelLoader.execute("flux.safetensors", **one) for one in ({}, {"keep": keep}, {"include": include}))
    usual, fewer, more = (set(six_bit_layers(result[0])) for result in results)
    assert fewer < usual < more


def test_settings_for_a_model_that_is_quantized_already(flux):
    assert convert(flux, "-o", flux.with_stem("done")) == 0
    assert "warnings" not in load(unet_name="done.safetensors").ui
    (warning,) = load(unet_name="done.safetensors", group_size="64", keep="attn").ui["warnings"]
    assert "so group_size and keep changed nothing. Start from the original model" in warning


def shapes_of(name, module):
    specs = {key: Spec(tuple(tensor.shape), torch.half) for key, tensor in module.state_dict().items()}
    return Source(f"{name}.safetensors", {key: Entry(spec, None) for key, spec in specs.items()})


@pytest.fixture(scope="module")
def encoders():
    base = t5_module("t5_config_base.json")
    modules = {"base": base, "xxl": t5_module(), "umt5": t5_module("umt5_config_xxl.json"), "l": clip_module()}
    modules["large"] = t5_module("t5_config_base.json", d_model=1024)
    for name in ("Qwen3_4B", "Qwen25_7BVLI"):
        modules[name] = getattr(comfy.text_encoders.llama, name)({}, None, **on_meta())
    return {name: shapes_of(name, module) for name, module in modules.items()}


@pytest.mark.parametrize(
    ("files", "kind"),
    [("l xxl", "FLUX"), ("xxl l", "SD3"), ("base", "STABLE_AUDIO"), ("l", "SD3"), ("xxl", "CHROMA"), ("umt5", "WAN"),
     ("Qwen3_4B", "LUMINA2"), ("Qwen3_4B", "STABLE_DIFFUSION"), ("Qwen25_7BVLI", "QWEN_IMAGE")],
)  # fmt: skip
def test_files_that_go_together(encoders, files, kind):
    text_encoder_check.require_fitting([encoders[name] for name in files.split()], comfy.sd.CLIPType[kind])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind"),
    [("UMT5-XXL", "WAN"), ("Qwen3-8B", "FLUX2"), ("Gemma 3 12B", "LTXV"), ("Gemma 4 E4B", "STABLE_DIFFUSION"),
     ("gpt-oss", "LENS")],
)  # fmt: skip
def test_the_large_encoders_are_not_refused(name, kind):
    text_encoder_check.require_fitting([shapes_of(name, released_shapes.encoders()[name]())], comfy.sd.CLIPType[kind])


@pytest.mark.parametrize(
    ("files", "kind", "said"),
    [
        ("l xxl", "STABLE_DIFFUSION", r"no place for xxl.safetensors.*Set type to sd3 or flux or hidream\.$"),
        ("xxl", "WAN", r"takes umt5xxl here.*xxl.safetensors is a T5_XXL.*Set type to .*sd3"),
        ("xxl", "STABLE_DIFFUSION", r"no place for xxl.safetensors.*Set type to sd3 or mochi or .*chroma"),
        ("xxl", "FLUX", r"flux takes clip_l and t5xxl here\. .*Add the other file, or set type to sd3"),
        ("l", "WAN", r"no place for l.safetensors.*Set type to stable_diffusion or sd3 or hidream\.$"),
        ("base", "FLUX", r"Set type to stable_audio\.$"),
        ("umt5", "CHROMA", r"Set type to wan\.$"),
        ("Qwen25_7BVLI", "WAN", r"Set type to qwen_image or hunyuan_image or longcat_image\.$"),
        ("Qwen3_4B", "KREA2", r"takes qwen3vl_4b here.*Set type to .*lumina2"),
    ],
)
def test_a_wrong_type_names_those_that_fit(encoders, files, kind, said):
    with pytest.raises(W6A8Error, match=said):
        text_encoder_check.require_fitting([encoders[name] for name in files.split()], comfy.sd.CLIPType[kind])


def test_an_encoder_with_known_names_and_another_size_is_refused(encoders):
    with pytest.raises(W6A8Error, match=r"large\.safetensors is not of the size .* encoder\.block\.0\."):
        text_encoder_check.require_fitting([encoders["large"]], comfy.sd.CLIPType.STABLE_AUDIO)


def test_the_table_of_types_speaks_of_what_comfyui_has():
    assert set(text_encoder_types.RECIPES) <= {kind.name.lower() for kind in comfy.sd.CLIPType}
    listed = {encoder for recipes in text_encoder_types.RECIPES.values() for recipe in recipes for encoder in recipe}
    assert listed - set(comfy.sd.TEModel.__members__) == {"BERT", "MINIMAX_MUSIC", "UMT5_BASE", "UMT5_XXL"}


@pytest.mark.parametrize(
    ("kind", "encoder"), [("qwen_image", "QWEN3VL_8B"), ("wan", "A_NEWER_ENCODER"), ("a_newer_type", "T5_XXL")]
)
def test_what_a_newer_comfyui_may_pair_is_not_ruled_out(kind, encoder):
    assert not text_encoder_types.rules_out(kind, [encoder])


@pytest.mark.slow
def test_t5_base_and_clip_l_are_refused_for_flux_before_any_work(folders, monkeypatch):
    save(small("t5"), folders / "text_encoders" / "t5-base.safetensors")
    save(randomise(clip_module(), torch.half), folders / "text_encoders" / "clip_l.safetensors")
    monkeypatch.delattr(OwnFormat, "encode")
    with pytest.raises(W6A8Error) as refusal:
        run(W6A8TextEncoderLoader, clip_name="t5-base.safetensors", clip_name2="clip_l.safetensors", type="flux")
    for words in (
        "flux takes clip_l and t5xxl",
        "no place for t5-base.safetensors",
        "alone as stable_audio",
        "No type",
    ):
        assert words in str(refusal.value)


@pytest.mark.slow
def test_the_files_of_a_text_encoder_share_its_budget(folders):
    parts = {"a": randomise(clip_module(), torch.half), "b": randomise(clip_module(), torch.half)}
    sources = [open_source(save(state, folders / f"{name}.safetensors")) for name, state in parts.items()]
    options = options_from(keep=r"^(?!.*layers\.[01]\.mlp)")
    least = sum(size_range(source, options)[0] for source in sources)
    files = list(map(reading.read, reading.plan_encoders(sources, replace(options, budget=least + 6_000_000))))
    assert [file.path.stem for file in files] == ["a", "b"]
    assert least + 4_500_000 < sum(file.report.bytes for file in files) <= least + 6_000_000


GEMMA = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}


@pytest.fixture
def ltx(folders, monkeypatch):
    """ComfyUI's Gemma 3 12B with all its layers but narrow, and a checkpoint with its projection."""
    llama, narrow = comfy.text_encoders.llama, {"gemma3_12b_model_config": GEMMA, "model_name": "gemma3_12b"}
    options = compat.text_encoder_options
    monkeypatch.setattr(compat, "text_encoder_options", lambda: options() | narrow)
    network = llama.Llama2_(llama.Gemma3_12B_Config(**GEMMA), device="meta", ops=on_meta()["operations"])
    state = {f"model.{name}": tensor for name, tensor in randomise(network, torch.bfloat16).items()}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a red fox in deep snow"]), model_writer=(vocabulary := io.BytesIO()),
        model_type="char", minloglevel=2,
    )  # fmt: skip
    state["spiece_model"] = torch.frombuffer(bytearray(vocabulary.getvalue()), dtype=torch.uint8)
    projection = {"text_embedding_projection.aggregate_embed.weight": torch.randn(96, 64 * 49).bfloat16()}
    diffusion = {f"model.diffusion_model.{name}": tensor for name, tensor in small("flux").items()}
    save(projection, folders / "text_encoders" / "projection.safetensors")
    save(diffusion, folders / "checkpoints" / "other.safetensors")
    paths = [
        save(state, folders / "text_encoders" / "gemma.safetensors"),
        save(diffusion | projection, folders / "checkpoints" / "ltx.safetensors"),
    ]
    return lambda: comfy.sd.load_clip(list(map(str, paths)), clip_type=comfy.sd.CLIPType.LTXV, model_options=narrow)


@pytest.mark.slow
def test_ltx_2s_encoder_loads_in_one_node(ltx):
    gemma = {"clip_name": "gemma.safetensors", "type": "ltxv", "keep": r"^(?!.*layers\.[01]\.mlp)"}
    clip = run(W6A8TextEncoderLoader, **gemma, ckpt_name="ltx.safetensors")
    result = encode(clip)
    assert result.shape[-1] == 96 and ran_int8(clip)
    # 48 random layers blow any rounding up, so this one has room to stay unquantized.
    other = run(W6A8TextEncoderLoader, **gemma, clip_name2="projection.safetensors", budget="1GB")
    assert relative_error(encode(other), encode(ltx())) < 1e-3
    assert torch.equal(*(c.cond_stage_model.text_embedding_projection.weight for c in (clip, other)))

    for inputs, said in (
        ({}, "Choose that checkpoint as ckpt_name"),
        ({"ckpt_name": "other.safetensors"}, "other.safetensors: it has no text projection"),
        ({"ckpt_name": "ltx.safetensors", "type": "flux"}, "the type ltxv"),
    ):
        with pytest.raises(W6A8Error, match=said):
            run(W6A8TextEncoderLoader, **gemma | inputs)
