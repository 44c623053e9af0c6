"""Calibrate, quantize, save, load and compare, through /prompt of a real ComfyUI server, on the trained t5-base."""

from pydoc_data.topics import topics

import pytest
from huggingface_hub import hf_hub_download
from live_server import serve
from support import needs_host

needs_host()

pytestmark = pytest.mark.slow
WORDS = topics["objects"].split() + topics["execmodel"].split()
TEXTS = [" ".join(WORDS[start : start + 200]) for start in range(0, 800, 200)]
KIND = {"type": "stable_audio"}
DENSE = {"dense": ("CLIPLoader", {"clip_name": "t5.safetensors"} | KIND)}
FIRST_BLOCKS = {"clip": ["dense", 0], "keep": r"block\.([4-9]|1\d)\."}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("comfyui")) as running:
        weights = hf_hub_download("google-t5/t5-base", "model.safetensors")
        (running.base / "models" / "text_encoders" / "t5.safetensors").symlink_to(weights)
        yield running


def recording(text):
    return DENSE | {
        "calibrate": ("W6A8Calibrate", {"name": "prose", "clip": ["dense", 0]}),
        "text": ("CLIPTextEncode", {"clip": ["calibrate", 1], "text": text}),
        "show": ("PreviewAny", {"source": ["text", 0]}),
    }


def saving(**inputs):
    return {
        "quantize": ("W6A8QuantizeTextEncoder", FIRST_BLOCKS | {"calibration": "prose"} | inputs),
        "save": ("W6A8Save", {"clip": ["quantize", 0], "filename_prefix": "calibrated"}),
    }


def test_calibrate_quantize_save_load_compare(server):
    for text in TEXTS[:2]:
        server.run(**recording(text))
    with pytest.raises(AssertionError, match=r"may not be complete yet, because CLIPTextEncode \(node text\)"):
        server.run(**recording(TEXTS[1]), **saving())
    outputs = server.run(**recording(TEXTS[2]), **saving(after=["text", 0]))
    assert "24 of 24 calibrated" in outputs["quantize"]["text"][0]
    inputs = {"clip_a": ["dense", 0], "text": TEXTS[3], "references": False}
    outputs = server.run(
        **DENSE,
        loaded=("W6A8TextEncoderLoader", {"clip_name": "calibrated_00001_.safetensors"} | KIND),
        plain=("W6A8QuantizeTextEncoder", FIRST_BLOCKS),
        with_data=("W6A8Compare", inputs | {"clip_b": ["loaded", 0]}),
        without=("W6A8Compare", inputs | {"clip_b": ["plain", 0]}),
        inspect=("W6A8Inspect", {"clip": ["loaded", 0], "after": ["with_data", 0]}),
    )
    with_data, without, inspected = (outputs[name]["w6a8"][0] for name in ("with_data", "without", "inspect"))
    print(f"t5-base, first four blocks: {with_data['error']:.4f} calibrated, {without['error']:.4f} without data")
    assert 0 < with_data["error"] < 0.9 * without["error"]
    calls = sum(count for kernel, count in inspected["backend"]["ran"].items() if kernel != "lookup")
    assert 2 * 24 <= calls < 2 * 24 + 6  # the first traced block runs some of its six layers twice


def test_one_click_on_padded_prompts(server):
    """Flux pads prompts to 256 tokens. Here it is fewer, for time."""
    padded = ("T5TokenizerOptions", {"clip": ["dense", 0], "min_padding": 0, "min_length": 128})
    inputs = FIRST_BLOCKS | {"clip": ["padded", 0], "auto_calibrate": "always"}
    outputs = server.run(
        **DENSE,
        padded=padded,
        quantize=("W6A8QuantizeTextEncoder", inputs),
        inspect=("W6A8Inspect", {"clip": ["quantize", 0]}),
    )
    summary, verdict = outputs["quantize"]["text"]
    print(verdict)
    assert "24 of 24 calibrated" in summary and verdict.startswith("Calibrated on 64 built-in prompts")
    assert "24 of 24 calibrated" in outputs["inspect"]["w6a8"][0]["summary"]
