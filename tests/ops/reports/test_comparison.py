import pytest

from comfy_w6a8.ops.reports import comparison
from comfy_w6a8.ops.reports.comparison import Case, Comparison, Reference, Side

REFERENCES = {"FP8": 0.04, "INT8": 0.01, "INT4": 0.15}


def compared(error, references, name="", cases=()):
    side, rows = Side(name, 1, None, 1), [Reference(*pair) for pair in references.items()]
    return Comparison("CLIP", "cpu", error, 1.0, side, side, rows, "", list(cases))


@pytest.mark.parametrize(
    ("error", "words", "broken"),
    [
        (0, "B gives exactly the same output as A", False),
        (0.005, "B is closer to A than INT8", False),
        (0.017, "B is closer to A than FP8, but not as close as INT8", False),
        (0.035, "B is about the same as FP8", False),
        (0.047, "B is about the same as FP8", False),
        (0.053, "B is closer to A than INT4, but not as close as FP8", False),
        (0.3, "B is further from A than INT4", False),
        (1.03, "B is broken, or is another model than A", True),
        (None, "An output is all zero, NaN or infinite", True),
    ],
)
def test_the_verdict_places_an_error_among_the_references(error, words, broken):
    result = compared(error, REFERENCES)
    assert (result.verdict, result.broken) == (words, broken)


def test_a_reference_that_failed_is_left_out_of_the_verdict():
    assert compared(0.02, {"INT8": None, "FP8": 0.04}).verdict == "B is closer to A than FP8"
    assert compared(0.02, {"INT8": None}).verdict.startswith("No verdict")


def test_names_and_prompts_stay_text_in_the_page(tmp_path):
    result = compared(0.1, {}, "<b>.safetensors", [Case("<script>", None, None)])
    page = comparison.as_page([result], tmp_path)
    assert "A is &lt;b&gt;.safetensors" in page and "B, &lt;script&gt;" in page
    assert "<b>" not in page and "<script>" not in page
