import pytest
import torch

from comfy_w6a8.ops.planning import patterns
from comfy_w6a8.ops.planning.card_fit import Room
from comfy_w6a8.ops.planning.working_memory import Need
from comfy_w6a8.ops.reports import card_report, format_comparison
from testbed.metrics import relative_error

GB = 10**9


def situation(memory, working=2 * GB):
    room = memory and Room(memory << 30, Need("a picture", working))
    return card_report.Situation(room, 24 * GB, 98 * GB // 10, 65 * GB // 10, False, False, 0, "")


@pytest.mark.parametrize(
    ("memory", "said"),
    [(32, "it fits"), (16, "W6A8 takes 9.80 GB, and the budget auto"), (10, "some layers in 4 bits"),
     (8, "No format fits"), (None, "no GPU")],
)  # fmt: skip
def test_advice_follows_the_card(memory, said):
    assert said in card_report.recommend(situation(memory))
    assert ("no compiler" in card_report.recommend(situation(memory)._replace(slow="no compiler"))) == bool(memory)


def test_advice_follows_the_working_memory():
    assert "No format fits" in card_report.recommend(situation(16, working=9 * GB))


@pytest.mark.parametrize(("pattern", "guess"), [("atention", "'attention'"), ("FFN", "'ffn'"), ("zzz", None)])
def test_a_pattern_that_matches_nothing_gets_a_guess_and_an_example(pattern, guess):
    said = patterns.pattern_help(pattern, ["layers.0.attention.qkv", "layers.0.ffn.0"])
    assert "such as layers.0.ffn.0" in said
    assert f"Did you mean {guess}?" in said if guess else "Did you mean" not in said


@pytest.mark.parametrize("name", card_report.USUAL_ERRORS)
def test_the_stated_error_of_another_format_is_the_measured_one(name):
    weight = torch.randn(256, 512)
    measured = relative_error(format_comparison.RIVALS[name].rounded(weight), weight)
    assert measured == pytest.approx(card_report.USUAL_ERRORS[name], rel=0.02)
