import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from comfy_w6a8.ops.formats import Entry, Spec
from comfy_w6a8.ops.planning import card_fit
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan, size_range
from comfy_w6a8.ops.planning.working_memory import Need
from comfy_w6a8.ops.sources import Source

GB = 10**9


def shapes_only(prefix="", **others):
    """16 GB that are never read."""
    shapes = {f"{prefix}blocks.{i}.{name}.weight": (16384, 12288) for i in range(20) for name in ("up", "down")}
    return Source("big", {name: Entry(Spec(shape, torch.bfloat16), None) for name, shape in (shapes | others).items()})


def room_for(weights, working=2 * GB, share=1.0):
    need = Need("a picture", working, share)
    return card_fit.Room(
        round(weights * (1 + card_fit.LORA_SHARE)) + need.fused + card_fit.RESERVED + card_fit.IN_USE, need
    )


def resident(source, fit):
    return card_fit.resident_bytes(source, make_plan(source, Options(budget=fit.budget)))


@settings(max_examples=10)
@given(st.integers(5 * GB, 16 * GB))
def test_it_fills_the_room_and_no_more(weights):
    source = shapes_only()
    assert 0.95 * weights <= resident(source, card_fit.choose([source], Options(), room_for(weights))) <= weights


def test_with_too_little_room_it_gets_six_bits_and_with_plenty_it_stays_whole():
    source = shapes_only()
    assert card_fit.choose([source], Options(), room_for(4 * GB))[1:3] == (None, False)
    plenty = card_fit.choose([source], Options(), room_for(40 * GB))
    assert plenty.budget == size_range(source, Options())[1]
    assert not make_plan(source, Options(budget=plenty.budget)).conversions()


def test_only_the_diffusion_model_of_a_checkpoint_must_fit():
    source = shapes_only("model.diffusion_model.", **{"vae.decoder.weight": (3 * GB // 2,)})
    fit = card_fit.choose([source], Options(), room_for(7 * GB))
    assert 6.8 * GB < resident(source, fit) <= 7 * GB < 9.8 * GB < fit.budget


def test_the_saving_of_fused_blocks_counts_only_while_every_layer_is_packed():
    source = shapes_only()
    small, large = (card_fit.choose([source], Options(), room_for(w * GB, 8 * GB, 0.75)).budget for w in (7, 14))
    assert (small, large) == pytest.approx((7 * GB, 14 * GB - 2 * GB / (1 + card_fit.LORA_SHARE)))
