import pytest
import torch

from comfy_w6a8.ops.formats import Entry
from comfy_w6a8.ops.planning import working_memory
from comfy_w6a8.ops.sources import Source

T5 = "encoder.block.0.layer.0.SelfAttention.k.weight"


def estimate(*names):
    return working_memory.estimate(Source("a", dict.fromkeys(names, Entry.of(torch.ones(4)))))


@pytest.mark.parametrize("name", [T5, "layers.0.self_attn.sinks", "thinker.layers.0.attention.query_key_value.weight"])
def test_a_text_encoder_needs_room_for_a_prompt(name):
    assert estimate(name).purpose == "a long prompt"


def test_a_checkpoint_needs_room_for_its_diffusion_model():
    assert estimate(f"t5.{T5}", "model.label_emb.0.0.weight").unfused == round(128 * 128 * 0.8 * 0.02 * 2**20)
