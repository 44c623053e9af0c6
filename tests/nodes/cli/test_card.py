import json
import re

import pytest
import torch
from support import convert, save, toy_model

from comfy_w6a8.ops.formats import Spec
from comfy_w6a8.ops.planning import card_fit, working_memory
from comfy_w6a8.ops.sources import open_source


def hollow(path, shapes):
    """A sparse file, whose tensors take no disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + Spec(shape, torch.bfloat16).nbytes
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


@pytest.fixture
def wan(tmp_path):
    """The block layers of Wan 14B, but for its attention to the text."""
    layers = {f"self_attn.{name}": (5120, 5120) for name in "qkvo"} | {"ffn.0": (13824, 5120), "ffn.2": (5120, 13824)}
    shapes = {f"blocks.{i}.{name}.weight": shape for i in range(40) for name, shape in layers.items()}
    return hollow(
        tmp_path / "wan.safetensors", shapes | {"head.modulation": (1, 2, 5120), "head.head.weight": (64, 5120)}
    )


def test_a_dry_run_says_what_fits_in_which_format_and_at_what_error(wan, tmp_path, capsys):
    assert convert(wan, "--dry-run", "--vram", "12GB", "--report", tmp_path / "r.json") == 0
    printed = capsys.readouterr().out
    # ComfyUI's 0.02 MiB for each of 21 x 60 x 104 positions, times 5120 / 2222, and three quarters of that when fused.
    # Of the 6.60 GB that this leaves, a LoRA may take 4% of what the weights do.
    assert "This 12 GB card has room for 6.35 GB of weights, beside 4.75 GB of working memory" in printed
    assert "a 832x480 video of 81 frames" in printed
    assert re.search(r"GGUF Q6_K, to compare +8.09 GB +1.77% +no", printed)  # 9.857 billion weights of 6.5625 bits
    assert re.search(r"W6A8 +8.0\d GB +1.97% +no\nW5A8 +6.\d\d GB +3.86% +no\nW4A8 +5.5\d GB +7.10% +yes", printed)
    assert re.search(
        r"it takes 6.[1-3]\d GB and stays on the card. Its layers are .*W4A8.*about [56].\d% weight", printed
    )
    (result,) = json.loads((tmp_path / "r.json").read_text())["files"]
    assert result["file_bytes"] <= result["fit"]["room"] == result["budget"]


def test_a_video_that_leaves_no_room_is_said(wan, capsys):
    assert convert(wan, "--dry-run", "--vram", "12", "--output-size", "1280x720x81") == 0
    printed = capsys.readouterr().out
    assert "Not even 4 bits fit" in printed and "does not fit" in printed and "240 W6A8" in printed


def test_with_a_format_vram_only_judges(wan, capsys):
    assert convert(wan, "--dry-run", "--vram", "16GB", "--format", "int8") == 0
    assert "stays on the card. Its layers are 240 INT8" in capsys.readouterr().out


def test_the_file_fits_has_the_error_that_was_foretold_and_is_skipped_later(tmp_path, capsys):
    source, output = save(toy_model(blocks=4), tmp_path / "toy.safetensors"), tmp_path / "out.safetensors"
    working = working_memory.estimate(open_source(source)).fused
    vram = f"{card_fit.RESERVED + card_fit.IN_USE + working + 850_000}B"
    arguments = (source, "-o", output, "--budget", "auto", "--vram", vram, "--report", tmp_path / "r.json")
    assert convert(*arguments) == 0
    (result,) = json.loads((tmp_path / "r.json").read_text())["files"]
    assert 800_000 < output.stat().st_size <= 850_000
    assert result["fit"]["plan"]["error"] == pytest.approx(result["mean_error"], rel=0.1)
    assert "a guess" in result["fit"]["purpose"]
    assert convert(*arguments) == 0
    assert "skipped" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--budget auto --device cpu", "with --vram"),
        ("--budget auto --vram 12GB --format int8", "cannot go with the format"),
        ("--output-size 512x512", "Add --budget auto"),
        ("--vram 12GB --output-size 720p", "Write it like 1024x1024"),
    ],
)
def test_flags_that_make_no_sense(wan, capsys, flags, said):
    assert convert(wan, "--dry-run", *flags.split()) == 2
    assert said in capsys.readouterr().err


def test_benchmark_is_a_flag(capsys):
    assert convert("--benchmark", "--device", "cpu") == 0
    assert "| Small layer | 64 | 512 to 512 |" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        convert("model.safetensors", "--benchmark")
