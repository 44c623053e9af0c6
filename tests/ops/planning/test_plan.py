import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.convert.pipeline import Conversion
from comfy_w6a8.ops.formats import INT8, W6A8, Entry
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import Source

BLOCK = {"blocks.0.a": (256, 256), "blocks.0.b": (256, 256)}


def source_of(shapes, device="meta"):
    return Source("test", {f"{n}.weight": Entry.of(torch.randn(shape, device=device)) for n, shape in shapes.items()})


def layer_plans(shapes, **options):
    return {planned.name: planned for planned in make_plan(source_of(BLOCK | shapes), Options(**options)).layers}


@pytest.mark.parametrize(
    ("layer", "shape", "reason"),
    [
        ("time_embed.0", (256, 256), "outside"),
        ("img_emb.proj.1", (256, 256), "outside"),
        ("encoder.lyric_encoder.embed_tokens", (512, 256), "no token embedding"),
        ("blocks.0.mlp.image_gate.proj", (256, 256), "router"),
        ("blocks.0.attn.relative_attention_bias", (64, 64), "embedding"),
        ("blocks.0.mlp.gate", (128, 256), "router"),
        ("blocks.0.emb_layers.1", (256, 256), "time"),
        ("blocks.0.odd", (256, 200), "multiple of 64"),
        ("blocks.0.norm1.linear", (256, 256), "recognise"),
        ("first_stage_model.up.0.q", (256, 256), "VAE"),
    ],
)
def test_layers_that_stay(layer, shape, reason):
    planned = layer_plans({layer: shape})[layer]
    assert planned.format is None
    assert reason in planned.reason


def test_towers_stay_and_modulation_experts_and_wide_gates_do_not():
    converted = dict.fromkeys(["blocks.0.img_mod.1", "blocks.0.experts.3.w1", "blocks.0.mlp.gate"], (1024, 256))
    result = layer_plans(converted | {"visual.blocks.0.a": (256, 256), "visual.blocks.0.b": (256, 256)})
    assert {layer for layer, planned in result.items() if planned.format} == {*BLOCK, *converted}


def test_keep_beats_include_and_include_cannot_break_detection():
    shapes = {"final": (256, 256), "blocks.0.norm1.linear": (256, 256)}
    result = layer_plans(shapes, include=".", keep=r"\.b$")
    assert {layer for layer, planned in result.items() if planned.format} == {"final", "blocks.0.a"}


def test_rotation_and_portable():
    shapes = {"blocks.0.narrow": (256, 640)}
    assert layer_plans(shapes, group_size=32)["blocks.0.narrow"].format == W6A8(32, 64)
    portable = layer_plans(shapes, portable=True)
    assert portable["blocks.0.narrow"].format == INT8(0, 64)
    assert portable["blocks.0.a"].format == W6A8(16, 256)


def test_a_pattern_that_matches_nothing_is_pointed_out():
    assert "'tpyo' matches no layer" in make_plan(source_of(BLOCK), Options(keep="tpyo")).notes[0].text


@pytest.mark.parametrize(
    ("pattern", "why"),
    [("odd", "200 columns are not a multiple of 64 (1)"), ("conv", "only tensors such as blocks.0.conv.weight")],
)
def test_an_include_that_reaches_nothing_says_why(pattern, why):
    source = source_of(BLOCK | {"blocks.0.odd": (256, 200), "blocks.0.conv": (64, 64, 3, 3)})
    assert why in make_plan(source, Options(include=pattern)).notes[0].text
    assert not make_plan(source, Options(include=f"{pattern}|a$")).notes


VOCABULARY = dict.fromkeys(["model.embed_tokens", "model.embed_tokens_per_layer", "model.lm_head"], (999, 256))


@pytest.mark.parametrize("options", [{}, {"format": "w4a8"}, {"include": "."}, {"budget": 880_000}])
def test_embeddings_and_heads_get_int8_and_never_fewer_bits(options):
    result = layer_plans(VOCABULARY, **options)
    assert {result[layer].format for layer in VOCABULARY} == {INT8(0, 256)}
    assert layer_plans(VOCABULARY, keep="embed")["model.embed_tokens"].format is None


def test_nothing_to_quantize_and_bad_patterns_are_errors():
    with pytest.raises(W6A8Error, match="test: it has no layer to quantize"):
        make_plan(source_of({"a": (256, 256)}), Options())
    with pytest.raises(W6A8Error, match="not a regular expression"):
        Options(keep="*attn")


NAMES = st.lists(
    st.sampled_from(["blocks", "0", "1", "attn", "gate", "é <b>", "visual", "shared"]), min_size=1, max_size=4
).map(".".join)
SHAPES = st.tuples(st.sampled_from([1, 64, 67]), st.sampled_from([0, 48, 64, 256, 320]))


@given(st.dictionaries(NAMES, SHAPES, max_size=6), SHAPES, st.sampled_from([16, 32, 64]), st.booleans())
def test_a_plan_predicts_every_tensor_of_the_result(shapes, expert, group_size, portable):
    source = source_of(BLOCK | shapes | {"blocks.0.experts.down_proj": (3, *expert)}, "cpu")
    options = Options(group_size, "fast", "cpu", portable=portable)
    plan = make_plan(source, options)
    made = {name: (tuple(t.shape), t.dtype) for name, t in Conversion(source, plan, options).tensors()}
    assert made == plan.specs(source)
    assert made.keys() >= source.tensors.keys()
    assert all(planned.reason for planned in plan.layers)
