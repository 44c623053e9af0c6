"""What the benchmark times: a layer and a transformer block on random weights, in each format."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import comfy_kitchen
import torch
from torch import Tensor
from torch.nn import functional

from ...kernels import Fusion, Packed, dequantize, linear, selftest, use_backend
from ...kernels.torch_ops import qk_rope
from ...kernels.types import DispatchKey, Heads, Rope, UnavailableError

Linear = Callable[[Tensor], Tensor]

_HEAD_WIDTH = 128
_EPS = 1e-6


def packed_weight(key: DispatchKey, n: int, k: int) -> Packed:
    """It keeps the size of its input, as a trained layer does. That matters to FP16, and to the card's power draw."""
    weight = selftest.random_weight(key, n, k)
    gain = dequantize(weight.rows(slice(0, 64))).norm(dim=1).mean()
    return weight._replace(row_scales=weight.row_scales / gain)


def dense_linear(key: DispatchKey, weight: Packed) -> Linear:
    dense = dequantize(weight, key.dtype)
    return lambda x: functional.linear(x, dense)


def has_native_fp8(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    capability = torch.cuda.get_device_capability(device)
    return (capability >= (12, 0) or capability == (9, 5)) if torch.version.hip else capability >= (8, 9)


def fp8_linear(key: DispatchKey, weight: Packed) -> Linear:
    """As ComfyUI runs a scaled FP8 file: kitchen rounds the input, and torch multiplies."""
    if not has_native_fp8(key.device):
        raise UnavailableError("this device does not multiply FP8")
    dense = dequantize(weight, key.dtype)
    scale = dense.abs().amax().float() / torch.finfo(torch.float8_e4m3fn).max
    rounded, one = comfy_kitchen.quantize_per_tensor_fp8(dense, scale), torch.ones_like(scale)

    def run(x: Tensor) -> Tensor:
        rows = comfy_kitchen.quantize_per_tensor_fp8(x.flatten(0, -2), one)
        return torch._scaled_mm(rows, rounded.t(), one, scale, out_dtype=x.dtype).view(*x.shape[:-1], -1)

    return run


def kitchen_linear(key: DispatchKey, weight: Packed) -> Linear:
    def run(x: Tensor) -> Tensor:
        with use_backend("kitchen"):
            return linear(x, weight)

    return run


class Block(NamedTuple):
    """A block as Flux and Wan have it: attention and a feed-forward part, each normed, modulated and gated."""

    x: Tensor  # [1, tokens, width]
    modulations: Tensor  # [2, 3, 1, 1, width]: the shift, the scale and the gate of each half
    norm_weight: Tensor  # of the queries and keys
    rope: Tensor  # [1, tokens, 1, pairs, 2, 2]

    @classmethod
    def random(cls, key: DispatchKey, tokens: int, width: int) -> Block:
        angles = selftest.normal(key._replace(dtype=torch.float32), 1, tokens, 1, _HEAD_WIDTH // 2, seed=1)
        rope = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=-1).unflatten(-1, (2, 2))
        modulations = selftest.normal(key, 2, 3, 1, 1, width, seed=2) * 0.3
        norm_weight = 1 + selftest.normal(key, _HEAD_WIDTH, seed=3) * 0.1
        return cls(selftest.normal(key, 1, tokens, width), modulations, norm_weight, rope)

    @staticmethod
    def layer_shapes(width: int) -> list[tuple[int, int]]:
        """N and K of its qkv, its projection, and its up and down layers."""
        return [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]

    def plain(self, layers: Sequence[Linear]) -> Tensor:
        """Step by step, as ComfyUI's blocks are written."""
        qkv, projection, up, down = layers

        def normed(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
            return torch.addcmul(shift, functional.layer_norm(x, x.shape[-1:], eps=_EPS), 1 + scale)

        def rotated(part: Tensor) -> Tensor:
            heads = functional.rms_norm(part.unflatten(2, (-1, _HEAD_WIDTH)), (_HEAD_WIDTH,), self.norm_weight, _EPS)
            return comfy_kitchen.apply_rope1(heads, self.rope).flatten(2)

        shift, scale, gate = self.modulations[0]
        q, k, v = qkv(normed(self.x, shift, scale)).chunk(3, dim=-1)
        x = torch.addcmul(self.x, projection(_attention(rotated(q), rotated(k), v)), gate)
        shift, scale, gate = self.modulations[1]
        return torch.addcmul(x, down(functional.gelu(up(normed(x, shift, scale)), approximate="tanh")), gate)

    def fused(self, weights: Sequence[Packed], tally: Counter[str]) -> Tensor:
        """With the calls that the pack's fused blocks make."""
        qkv, projection, up, down = weights

        def run(x: Tensor, weight: Packed, fusion: Fusion) -> Tensor:
            return linear(x, weight, None, fusion, tally)

        shift, scale, gate = self.modulations[0]
        q, k, v = run(self.x, qkv, Fusion("layer_norm", eps=_EPS, scale=scale, shift=shift)).chunk(3, dim=-1)
        queries, keys = (Heads(part, part, self.norm_weight, _EPS) for part in (q, k))
        qk_rope(queries, keys, None, _HEAD_WIDTH, Rope(self.rope))
        x = run(_attention(q, k, v), projection, Fusion(residual=self.x, residual_scale=gate))
        shift, scale, gate = self.modulations[1]
        hidden = run(x, up, Fusion("layer_norm", eps=_EPS, scale=scale, shift=shift))
        return run(hidden, down, Fusion("gelu_tanh", residual=x, residual_scale=gate, in_place=True))


def _attention(*qkv: Tensor) -> Tensor:
    q, k, v = (part.unflatten(2, (-1, _HEAD_WIDTH)).transpose(1, 2) for part in qkv)
    return functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
