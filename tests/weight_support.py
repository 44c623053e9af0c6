"""Packed weights that leave no case of a decoder out."""

import torch

from comfy_w6a8.kernels import Packed, codec
from comfy_w6a8.kernels.types import CODEBOOK_BITS


def every_code_under_every_scale(bits, device="cpu"):
    """Each row has one finite e4m3 scale, of either sign, and every code in an order of its own."""
    generator = torch.Generator().manual_seed(bits)
    scales = torch.tensor([byte for byte in range(256) if byte & 127 != 127], dtype=torch.uint8)[:, None].repeat(1, 4)
    codes = (torch.rand(254, 64, generator=generator).argsort() % (1 << bits)).to(torch.uint8)
    codebook = torch.randn(1 << bits, generator=generator).to(device) if bits in CODEBOOK_BITS else None
    return Packed(*(t.to(device) for t in (codec.pack(codes, bits), scales, torch.ones(254))), 16, 64, bits, codebook)
