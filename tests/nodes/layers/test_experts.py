"""Stacked banks of experts, from a file into ComfyUI's gpt-oss. Its weights are random."""

import json

import pytest
import torch
from safetensors.torch import load_file
from source_support import comfy_layer, converted, under
from support import convert, header_of, needs_gpu, needs_host, needs_kitchen_oracle, needs_odd_widths, save

from testbed.metrics import relative_error

needs_host()

import comfy.model_management
import comfy.sd
from tokenizers import Tokenizer, models

from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeTextEncoder
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.nodes.host import compat
from comfy_w6a8.nodes.layers.experts import W6A8Experts
from comfy_w6a8.nodes.layers.kinds import with_loadable_banks
from comfy_w6a8.nodes.loading import model_copy
from comfy_w6a8.ops.formats import parse_marker

pytestmark = pytest.mark.usefixtures("folders")
EXPERTS, WIDTH = 16, 256  # as many experts as a codebook has levels
CONFIG = {
    "vocab_size": 64, "hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1,
    "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": EXPERTS, "num_experts_per_tok": EXPERTS,
}  # fmt: skip
BANK = "layers.0.mlp.experts.down_proj"


def gpt_oss():
    layers = {f"self_attn.{x}_proj": (rows, WIDTH) for x, rows in zip("qkv", (128, 64, 64), strict=True)}
    layers |= {"self_attn.o_proj": (WIDTH, 128), "mlp.router": (EXPERTS, WIDTH)}
    layers |= {
        "mlp.experts.gate_up_proj": (EXPERTS, 2 * WIDTH, WIDTH),
        "mlp.experts.down_proj": (EXPERTS, WIDTH, WIDTH),
    }
    state = {"embed_tokens.weight": torch.randn(64, WIDTH) / 16, "layers.0.self_attn.sinks": torch.zeros(2)}
    for layer, shape in layers.items():
        state |= under(f"layers.0.{layer}", {"weight": torch.randn(shape) / 16, "bias": torch.randn(shape[:-1]) / 50})
    for norm in ("norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"):
        state[f"{norm}.weight"] = torch.ones(WIDTH)
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?")).to_str().encode()
    return {name: t.bfloat16() for name, t in state.items()} | {"tokenizer_json": torch.tensor(list(tokenizer)).byte()}


def load(state):
    options = {"gpt_oss_config": CONFIG, "selected_layers": (0,), "txt_offset": 0, "dtype": torch.bfloat16}
    state = compat.relabel(with_loadable_banks(dict(state)))
    clip = comfy.sd.load_text_encoder_state_dicts([state], model_options=options)
    model_copy.take_over(clip.patcher)
    return clip


def encode(clip):
    return clip.encode_from_tokens({"gpt_oss": [[(token, 1.0) for token in range(12)]]})


def bank_of(clip):
    return clip.cond_stage_model.gpt_oss.transformer.get_submodule(BANK)


@pytest.mark.parametrize(
    ("target", "width", "bound"), [("auto", 192, 0.07), ("int8", 256, 0.04), ("w4a8", 128, 0.25), ("w5a8", 160, 0.14)]
)
def test_banks_are_written_stacked_and_run_on_the_packs_kernels(folders, target, width, bound):
    state = gpt_oss()
    source = save(state, folders / "in.safetensors")
    result = converted(source, folders, "--format", target)
    parts = {name.rpartition(".")[2]: tensor for name, tensor in result.items() if name.startswith(BANK)}
    # The shapes that the loader of ComfyUI 0.42 flattens.
    shapes = {"weight": (WIDTH, width), "weight_scale": (WIDTH, 1), "weight_s_rel": (WIDTH, 16), "bias": (WIDTH,)}
    assert all(parts[part].shape == (EXPERTS, *shape) for part, shape in shapes.items() if part in parts)
    assert target != "w4a8" or parts["weight_codebook"].shape == (16,)
    assert parse_marker(parts["comfy_quant"])["num_experts"] == EXPERTS
    oldest = json.loads(header_of(folders / "result.safetensors")["comfy_w6a8"])["oldest_comfyui"]
    assert oldest == ("" if target == "w5a8" else "0.42.0")
    assert convert(source, "--verify", folders / "result.safetensors") == 0

    clip = load(result)
    assert 0 < relative_error(encode(clip), encode(load(state))) < bound
    assert isinstance(bank_of(clip), W6A8Experts) and "dequantized" not in bank_of(clip).calls
    assert bank_of(clip).calls.total() == EXPERTS


@pytest.mark.parametrize("stacked", [True, False])
@pytest.mark.parametrize(
    "case", ["w4a8", pytest.param("w6a8", marks=needs_kitchen_oracle), pytest.param("w3a8", marks=needs_odd_widths)]
)
def test_a_bank_from_another_converter_passes_through_and_loads(folders, case, stacked):
    state = gpt_oss()
    parts, decoded = comfy_layer(case, state[f"{BANK}.weight"].flatten(0, 1))
    if stacked:
        parts = {part: t.unflatten(0, (EXPERTS, -1)) if len(t) == len(decoded) else t for part, t in parts.items()}
    result = converted(save(state | under(BANK, parts), folders / "in.safetensors"), folders)
    assert torch.equal(result[f"{BANK}.weight"], parts["weight"])
    last = bank_of(load(result)).expert_weight(EXPERTS - 1)
    assert relative_error(last.dequantize().cpu(), decoded[-WIDTH:]) < 0.005


@needs_gpu
def test_an_encoder_runs_with_every_layer_offloaded(folders, monkeypatch):
    clip = load(converted(save(gpt_oss(), folders / "in.safetensors"), folders))
    expected = encode(clip)
    compat.unload(clip.patcher)
    monkeypatch.setattr(comfy.model_management, "vram_state", comfy.model_management.VRAMState.NO_VRAM)
    assert torch.equal(encode(clip), expected)


@pytest.mark.usefixtures("unforced")  # the bank stays on the CPU
def test_a_bank_that_another_node_patches_is_dequantized_and_says_so(folders, warnings_said):
    bank = bank_of(load(converted(save(gpt_oss(), folders / "in.safetensors"), folders)))
    x = torch.randn(5, WIDTH).bfloat16()
    expected = bank.expert_linear(x, 1) - bank.bias[1]
    bank.weight_function = [lambda weight: 2 * weight]
    assert relative_error(bank.expert_linear(x, 1) - bank.bias[1], 2 * expected) < 0.02
    assert any("experts are dequantized" in warning for warning in warnings_said())


def test_a_loaded_encoder_gives_the_converters_banks(folders):
    state = gpt_oss()
    clip = W6A8QuantizeTextEncoder.execute(clip=load(state), auto_calibrate="never").args[0]
    saved = load_file(folders / "output" / W6A8Save.execute(clip=clip).ui["text"][0])
    expected = converted(save(state, folders / "in.safetensors"), folders)
    for name in (name for name in expected if name.startswith(BANK)):
        assert saved[name].shape == expected[name].shape
        assert torch.equal(saved[name].view(torch.uint8), expected[name].view(torch.uint8))
    assert torch.equal(encode(clip), encode(load(saved)))
