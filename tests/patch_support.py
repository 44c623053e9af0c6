"""Every kind of patch that ComfyUI applies to a weight, with random tensors.

Each is made for a weight of `n` rows and `k` columns whose elements are about 1/16, and changes it by a large share.
"""

import comfy.lora
import torch

RANK = 4


def noise(*shape, size=1 / 16):
    return torch.randn(shape) * size


def read(tensors):
    """The patch that ComfyUI makes of these parts of a file."""
    (patch,) = comfy.lora.load_lora({f"x.{name}": part for name, part in tensors.items()}, {"x": "x.weight"}).values()
    return patch


def pair(n, k, up="lora_up.weight", down="lora_down.weight", rank=RANK, size=1 / 16):
    return {up: noise(n, rank, size=rank**-0.5), down: noise(rank, k, size=size)}


def alpha(value):
    return {"alpha": torch.tensor(value)}


def by_row(n, k):
    return {"dora_scale": (torch.rand(n, 1) + 0.5) * k**0.5 / 16}


def by_column(n, k):
    return {"dora_scale": (torch.rand(1, k) + 0.5) * n**0.5 / 16}


def loha(n, k, rank=2):
    return pair(n, k, "hada_w1_a", "hada_w1_b", rank) | pair(n, k, "hada_w2_a", "hada_w2_b", rank, size=1)


def full_lokr(n, k):
    return {"lokr_w1": torch.randn(4, 4), "lokr_w2": noise(n // 4, k // 4)}


def glora(n, k):
    return pair(k, k, "a1.weight", "a2.weight", size=1 / 32) | pair(n, k, "b1.weight", "b2.weight")


def with_core(n, k):
    convolution = {name: matrix[..., None, None] for name, matrix in pair(n, k).items()}
    return convolution | {"lora_mid.weight": noise(RANK, RANK, 1, 1, size=0.5)}


# Those that run beside a packed Linear, and so add no error.
BRANCHES = {
    "LoRA": lambda n, k: read(pair(n, k)),
    "LoRA with alpha": lambda n, k: read(pair(n, k) | alpha(2.5)),
    "DoRA of rows": lambda n, k: read(pair(n, k) | by_row(n, k) | alpha(2.0)),
    "DoRA of columns": lambda n, k: read(pair(n, k) | by_column(n, k) | alpha(2.0)),
    "LoHa": lambda n, k: read(loha(n, k) | alpha(1.5)),
    "LoHa with DoRA": lambda n, k: read(loha(n, k) | by_column(n, k)),
    "LoKr": lambda n, k: read(full_lokr(n, k)),
    "thin LoKr": lambda n, k: read(
        {"lokr_w1": torch.randn(2, 2)} | pair(n // 2, k // 2, "lokr_w2_a", "lokr_w2_b") | alpha(3.0)
    ),
    "LoKr with DoRA of rows": lambda n, k: read(full_lokr(n, k) | by_row(n, k)),
    "LoKr with DoRA of columns": lambda n, k: read(full_lokr(n, k) | by_column(n, k)),
}
MERGES = {
    "LoRA with a core": lambda n, k: read(with_core(n, k)),
    "LoHa of high rank": lambda n, k: read(loha(n, k, rank=12)),
    "GLoRA": lambda n, k: read(glora(n, k) | alpha(3.0)),
    "GLoRA with DoRA": lambda n, k: read(glora(n, k) | by_column(n, k)),
    "OFT": lambda n, k: read({"oft_blocks": noise(n // 16, 16, 16, size=0.2)}),
    "BOFT": lambda n, k: read(
        {"oft_blocks": noise(2, n // 16, 16, 16, size=0.2), "rescale": torch.rand(n, 1) + 0.5} | alpha(0.0)
    ),
    "diff": lambda n, k: read({"diff": noise(n, k)}),
    "set": lambda n, k: read({"set_weight": noise(n, k)}),
}
KINDS = BRANCHES | MERGES
