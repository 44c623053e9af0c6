import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.sizes import BitsPerWeight, is_auto, parse_budget, parse_output_size, parse_vram


@pytest.mark.parametrize("text", ["12GB", "12", " 12 gb ", "12G", "12GiB", "12,0 GB", "12288MiB", "\uff11\uff12GB"])
def test_a_card_has_the_gibibytes_that_it_is_sold_with(text):
    assert parse_vram(text) == 12 << 30


@pytest.mark.parametrize("text", ["", "0", "-12GB", "RTX 3060", "12288"])
def test_what_is_no_vram(text):
    with pytest.raises(W6A8Error, match="the VRAM"):
        parse_vram(text)


@given(
    st.integers(16, 16384), st.integers(16, 16384), st.integers(1, 10000), st.sampled_from(["x", " X ", "\xd7", "*"])
)
def test_an_output_size_as_people_write_it(width, height, frames, mark):
    assert parse_output_size(f" {width}{mark}{height}\xa0") == (width, height, 1)
    assert parse_output_size(f"{width}{mark}{height}{mark}{frames}") == (width, height, frames)
    assert parse_output_size(f"{width}{mark}{height}, {frames} frames") == (width, height, frames)


@pytest.mark.parametrize("text", ["720p", "1024", "16:9", "0x512", "512x512x0", "99999x512", "1x2x3x4"])
def test_what_is_no_output_size(text):
    with pytest.raises(W6A8Error, match="Write it like 1024x1024"):
        parse_output_size(text)


@given(st.text("0123456789x,. gb", max_size=12) | st.text(max_size=12))
def test_any_text_is_read_or_refused(text):
    with contextlib.suppress(W6A8Error):
        assert parse_vram(text) > 0
    with contextlib.suppress(W6A8Error):
        assert min(parse_output_size(text) or [1]) > 0


@given(
    st.integers(100, 3200),
    st.sampled_from(".,"),
    st.sampled_from(["bpw", " BPW ", "\xa0bits", "-bit", " bits per weight", " bits/weight", "\uff42\uff50\uff57"]),
)
def test_bits_a_weight_as_people_write_them(hundredths, mark, unit):
    budget = parse_budget(f"{hundredths // 100}{mark}{hundredths % 100:02}{unit}")
    assert budget.nbytes(800_000) == hundredths * 1000
    assert str(budget) == f"{hundredths / 100:g}bpw" and parse_budget(str(budget)) == budget


@pytest.mark.parametrize("text", ["5.5", "bpw", "0bpw", "55bpw", "-5bpw", "5.5.5bpw", "5bpw 11GB", "nanbpw", "5 Gbit"])
def test_what_is_no_budget(text):
    with pytest.raises(W6A8Error, match=r"Write it like 11GB, 10\.5 GiB or 5\.5bpw"):
        parse_budget(text)


@given(st.text("0123456789.,bpwitGB -", max_size=9) | st.text(max_size=9))
def test_any_text_is_a_budget_or_is_refused(text):
    with contextlib.suppress(W6A8Error):
        budget = parse_budget(text)
        assert 1 <= budget.bits <= 32 if isinstance(budget, BitsPerWeight) else budget >= 0


@given(st.integers(1000, 10**11), st.floats(1, 31))
def test_bits_that_are_named_as_enough_are_enough(weights, bits):
    nbytes = int(weights * bits / 8) + 1
    enough = parse_budget(str(BitsPerWeight.enough_for(nbytes, weights)))
    assert nbytes <= enough.nbytes(weights) <= nbytes + weights / 800


def test_auto_in_any_case():
    assert is_auto(" Auto ") and not is_auto("automatic") and not is_auto(None)
