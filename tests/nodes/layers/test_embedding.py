"""INT8 token embeddings and heads in a real ComfyUI. The encoders have random weights."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file
from source_support import comfy_layer, converted, under
from support import convert, needs_host, save

from testbed.metrics import relative_error

needs_host()

import comfy.ops
import comfy.sd
import comfy.text_encoders.llama
from host_support import encode, run

from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.layers.embedding import W6A8Embedding
from comfy_w6a8.nodes.layers.kinds import in_place_of
from comfy_w6a8.nodes.loading import model_copy
from comfy_w6a8.ops.formats import INT8
from comfy_w6a8.ops.quantize.encoding import Task
from testbed import random_encoders, random_models, released_shapes

pytestmark = pytest.mark.usefixtures("folders")
TABLE = "model.embed_tokens"


@cache
def qwen(lm_head=False):
    return random_encoders.qwen3_4b(**random_encoders.SMALL_QWEN3, lm_head=lm_head)


def network(clip):
    return clip.cond_stage_model.qwen3_4b.transformer


def quantized(clip, **inputs):
    return run(W6A8QuantizeTextEncoder, clip=clip, auto_calibrate="never", **inputs)


def logits(clip, hidden):
    clip.load_model()
    return network(clip).logits(hidden.to(clip.patcher.load_device)).cpu()


@pytest.mark.parametrize(
    ("name", "q6_k_gb", "limit"),
    [("UMT5-XXL", 4.66, 1.05), ("Qwen3-8B", 6.72, 1.05), ("Gemma 3 12B", 10.5, 1.05), ("Gemma 4 E4B", 7.12, 1.12),
     ("gpt-oss", 21.54, 1.05)],
)  # fmt: skip
@pytest.mark.usefixtures("without_dynamic_vram")
def test_real_encoders_are_about_as_small_as_q6_k(name, q6_k_gb, limit):
    _, packed, q6_k = released_shapes.encoder_sizes(released_shapes.encoders()[name]())
    assert q6_k / 1e9 == pytest.approx(q6_k_gb, rel=0.01)
    assert packed <= limit * q6_k


def test_the_stock_loader_reads_an_int8_embedding_and_head_with_their_scales(folders):
    config = random_encoders.SMALL_QWEN3 | {"hidden_size": 1024, "vocab_size": 512, "lm_head": True}
    module = comfy.text_encoders.llama.Qwen3_06B(config, None, **random_models.on_meta())
    state = random_models.randomise(module, torch.bfloat16)
    state["lm_head.weight"] = state.pop("model.lm_head.weight")  # as transformers names it
    source, output = save(state, folders / "qwen.safetensors"), folders / "out.safetensors"
    assert convert(source, "-o", output, "--format", "int8") == convert(source, "--verify", output) == 0

    options = {"qwen3_06b_model_config": config}
    clip = comfy.sd.load_clip([str(output)], model_options=options)
    model, tokens = clip.cond_stage_model.qwen3_06b.transformer.model.cpu(), torch.tensor([[3, 511, 0]])
    assert model.embed_tokens.quant_format == model.lm_head.quant_format == INT8.name
    assert relative_error(model.embed_tokens(tokens), state[f"{TABLE}.weight"][tokens]) < 0.012
    assert relative_error(model.lm_head.weight.dequantize(), state["lm_head.weight"]) < 0.012


@pytest.mark.parametrize("lm_head", [False, True])
def test_quantizing_saving_and_loading_agree(folders, lm_head):
    dense = qwen(lm_head).load()
    clip = quantized(dense)
    assert isinstance(network(clip).model.embed_tokens, W6A8Embedding)
    assert clip.patcher.model_size() < 0.56 * dense.patcher.model_size()
    assert 0 < relative_error(encode(clip), encode(dense)) < 0.08
    hidden = torch.randn(1, 1, 64).bfloat16()
    assert 0 < relative_error(logits(clip, hidden), logits(dense, hidden)) < 0.02

    saved = load_file(folders / "output" / run(W6A8Save, clip=clip)["text"][0])
    loaded = qwen(lm_head).load(compat.relabel(saved))
    model_copy.take_over(loaded.patcher)
    assert torch.equal(encode(loaded), encode(clip))
    tokens = loaded.tokenize("Once")
    assert len(loaded.generate(tokens, do_sample=False, max_length=3)) == 3


@pytest.mark.parametrize("lm_head", [False, True])
def test_generation_respects_weight_only(lm_head):
    clip, hidden = quantized(qwen(lm_head).load(), weight_only=True), torch.randn(1, 1, 64).bfloat16()
    model = network(clip).model
    head = model.lm_head if lm_head else model.embed_tokens
    clip.load_model()
    hidden = hidden.to(head.weight.device)
    # Newer hosts multiply by the bare weight, and switch to INT8 every layer whose config does not object.
    assert torch.equal(torch.nn.functional.linear(hidden, head.weight), hidden @ head.weight.dequantize().T)
    assert model.layers[0].mlp.up_proj._full_precision_mm_config
    clip.generate(clip.tokenize("Once"), do_sample=False, max_length=2)
    assert set(model.layers[0].mlp.up_proj.calls) == {"dequantized"}


def test_gemmas_embedding_still_scales_its_rows():
    config = comfy.text_encoders.llama.Gemma2_2B_Config(vocab_size=100, hidden_size=256, num_hidden_layers=0)
    table = comfy.text_encoders.llama.Llama2_(config, ops=comfy.ops.manual_cast).embed_tokens
    table.weight = torch.nn.Parameter(weight := torch.randn(100, 256))
    task = Task(TABLE, "fast", weight.device)
    packed = in_place_of(table, INT8(0, 256).encode(weight, task).tensors, None, torch.float32, False)
    assert relative_error(packed(torch.tensor([[7, 99]])), 16 * weight[None, [7, 99]]) < 0.012


def lookup_error(clip, table):
    """Of the rows that a prompt looks up. The error of the 6-bit layers behind them would hide theirs."""
    lookups = []
    with network(clip).model.embed_tokens.register_forward_hook(lambda _, args, rows: lookups.append((args[0], rows))):
        encode(clip)
    ((tokens, rows),) = lookups
    return relative_error(rows.cpu(), table[tokens.cpu()])


def test_a_patch_of_the_embedding_applies_and_comes_off():
    clip, table = quantized(qwen().load()), qwen().state[f"{TABLE}.weight"]
    before, patched, change = encode(clip), clip.clone(), torch.randn(table.shape) / 8
    assert patched.add_patches({f"qwen3_4b.transformer.{TABLE}.weight": ("diff", (change,))})
    for _ in range(2):  # dynamic VRAM patches at the first lookup, and keeps the result for the second
        assert lookup_error(patched, table + change) < 0.02

    # The same 6-bit layers behind a table that had the change before it was quantized.
    expected = encode(quantized(qwen().load(qwen().state | {f"{TABLE}.weight": (table + change).to(table.dtype)})))
    assert relative_error(encode(patched), expected) < 0.08 < relative_error(before, expected) / 2

    assert lookup_error(clip, table) < 0.012
    assert torch.equal(encode(clip), before)


def test_an_embedding_takes_the_type_that_comfyui_would_cast_it_to():
    dense = qwen().load()
    table = network(dense).model.embed_tokens
    table.weight_comfy_model_dtype = torch.float16  # as dynamic VRAM leaves the table of a BF16 file
    assert table.weight.dtype == torch.bfloat16
    assert network(quantized(dense)).model.embed_tokens.weight.dtype == torch.float16


@pytest.mark.parametrize("flags", [(), ("--keep", "embed"), ("--format", "w4a8")])
@pytest.mark.parametrize("case", ["plain FP8", "e4m3", "int8 rows"])
def test_an_embedding_of_8_bits_is_never_widened(folders, case, flags):
    state = dict(qwen().state)
    weight = state.pop(f"{TABLE}.weight")[:512]
    parts, decoded = {"weight": weight.to(torch.float8_e4m3fn)}, weight.to(torch.float8_e4m3fn)
    if case != "plain FP8":
        parts, decoded = comfy_layer(case, weight)
    result = converted(save(state | under(TABLE, parts), folders / "in.safetensors"), folders, *flags)
    assert torch.equal(result[f"{TABLE}.weight"].view(torch.uint8), parts["weight"].view(torch.uint8))
    assert "model.layers.0.mlp.up_proj.weight_s_rel" in result

    table = comfy.ops.mixed_precision_ops(compute_dtype=torch.float32).Embedding(512, 64)
    table.load_state_dict({name.rpartition(".")[2]: t for name, t in result.items() if name.startswith(TABLE)})
    assert table.weight._qdata.itemsize == 1 and relative_error(table(torch.arange(512)), decoded) < 1e-6


def test_the_fp8_embedding_of_a_loaded_encoder_is_saved_in_8_bits(folders):
    clip = qwen().load()
    table = network(clip).model.embed_tokens
    table.weight = torch.nn.Parameter(table.weight.to(torch.float8_e4m3fn), requires_grad=False)
    saved = load_file(folders / "output" / run(W6A8Save, clip=quantized(clip))["text"][0])
    assert saved[f"{TABLE}.weight"].dtype == torch.float8_e4m3fn and f"{TABLE}.comfy_quant" in saved


def test_a_packed_head_whose_scale_comfyui_would_drop_fails_verify_and_is_renamed(folders, capsys):
    head, _ = comfy_layer("int8 rows", torch.randn(512, 64))
    state = qwen().state | {f"{TABLE}.weight": torch.randn(512, 64)} | under("lm_head", head)
    source = save(state, folders / "in.safetensors")
    assert convert("--verify", source) == 1 and "lm_head: stock ComfyUI renames" in capsys.readouterr().err
    assert torch.equal(converted(source, folders)["model.lm_head.weight_scale"], head["weight_scale"])
