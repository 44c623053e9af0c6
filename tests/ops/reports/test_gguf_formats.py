import pytest
import torch

from comfy_w6a8.ops.reports import gguf_formats
from comfy_w6a8.ops.reports.format_comparison import RIVALS
from testbed.metrics import relative_error

gguf = pytest.importorskip("gguf")


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1"])
def test_rounding_is_that_of_the_gguf_library(name):
    weight, kind, rival = torch.randn(32, 512), gguf.GGMLQuantizationType[name], RIVALS[f"GGUF {name}"]
    blocks = gguf.quants.quantize(weight.numpy(), kind)
    assert relative_error(rival.rounded(weight), torch.tensor(gguf.quants.dequantize(blocks, kind))) < 5e-4
    assert rival.bits == 8 * blocks.nbytes / weight.numel()


def q6_k_bytes(blocks):
    codes = (blocks.codes + 32).byte().view(-1, 2, 4, 32)  # two halves of four runs
    low, high = codes & 15, codes >> 4
    nibbles = low[:, :, :2] | low[:, :, 2:] << 4
    pairs = high[:, :, 0] | high[:, :, 1] << 2 | high[:, :, 2] << 4 | high[:, :, 3] << 6
    parts = (nibbles, pairs, blocks.group_scales.char(), blocks.block_scales)
    return torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts], dim=1)


def test_q6_k_blocks_decode_in_the_gguf_library():
    weight = torch.randn(64, 256).clamp(-3.9, 3.9)
    weight[3], weight[4, :16] = 0, 0
    stored = q6_k_bytes(gguf_formats.q6_k_blocks(weight))
    decoded = torch.tensor(gguf.quants.dequantize(stored.numpy(), gguf.GGMLQuantizationType.Q6_K))
    assert torch.equal(RIVALS["GGUF Q6_K"].rounded(weight), decoded)
    assert 0.016 < relative_error(decoded, weight) < 0.019
    assert RIVALS["GGUF Q6_K"].bits == 8 * stored.numel() / weight.numel()


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "Q5_1"])
def test_the_error_depends_on_neither_scale_nor_width(name):
    weight, rounded = torch.randn(33, 576), RIVALS[f"GGUF {name}"].rounded
    usual = relative_error(rounded(weight), weight)
    assert relative_error(rounded(weight * 1e-7) * 1e7, weight) == pytest.approx(usual, rel=0.05)
