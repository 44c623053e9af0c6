import os
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import needs_host

from testbed import ROOT

needs_host()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_model_is_trained_and_its_formats_are_ranked(tmp_path):
    pytest.importorskip("skimage")

    def run(name, *arguments):
        command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
        environment = os.environ | {"COMFY_W6A8_CACHE": str(tmp_path / "cache")}
        return subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    weights, sheet = tmp_path / "flux.safetensors", tmp_path / "sheet.png"
    assert "step 1, loss" in run("train_small_flux", weights, "--seconds", 0.1)

    # One step leaves every gate shut, so that no format would have an error.
    state = load_file(weights)
    weights = tmp_path / "open.safetensors"
    save_file({name: t + torch.randn_like(t) / 30 if t.dim() == 2 else t for name, t in state.items()}, weights)

    printed = run("pictures", weights, "--steps", 1, "--only", "^INT8|Q5_1", "--sheet", sheet)
    rows = re.findall(r"^\| (?:INT8 convrot|GGUF Q5_1) \| (.*) \|$", printed, re.MULTILINE)
    (size, error, psnr, _), (small_size, large_error, low_psnr, _) = (map(float, row.split(" | ")) for row in rows)
    assert (size, small_size) == pytest.approx((28.9, 22.5), abs=0.2)
    assert 0 < 2 * error < large_error < 0.2 and psnr > low_psnr + 6
    assert Image.open(sheet).height == 3 * 64
