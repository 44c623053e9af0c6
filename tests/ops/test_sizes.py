import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.sizes import is_auto, parse_output_size, parse_vram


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


def test_auto_in_any_case():
    assert is_auto(" Auto ") and not is_auto("automatic") and not is_auto(None)
