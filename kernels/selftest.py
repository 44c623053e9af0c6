"""Check a backend against eager, and time it, on made-up layers."""

from __future__ import annotations

import math
import statistics
import time
from types import ModuleType

import torch
from torch import Tensor

from . import codec, eager
from .types import DispatchKey, LinearKernel, Packed, UnavailableError

# Kernels that rotate in 16 bits differ from eager by up to 1%. A wrong index or scale gives far more.
_TOLERANCE = 0.02


def _normal(device: torch.device, *shape: int) -> Tensor:
    # A generator of its own leaves the user's seed alone.
    return torch.randn(shape, dtype=torch.float32, device=device, generator=torch.Generator(device).manual_seed(6))


def random_weight(kind: DispatchKey, n: int, k: int, group_size: int = 16) -> Packed:
    """Every code, and group scales from 1 to 6.5, so that some values saturate."""
    generator = torch.Generator(kind.device).manual_seed(8)
    codes = torch.randint(-128, 128, (n, k // 4 * 3), dtype=torch.int8, device=kind.device, generator=generator)
    scales = torch.randint(0x38, 0x4E, (n, k // group_size), dtype=torch.uint8, device=kind.device, generator=generator)
    if kind.float_scales:
        scales = codec.scale_values(scales) * 0.97
    return Packed(codes, scales, (_normal(kind.device, n).abs() + 0.5) * 1e-5, group_size, kind.rotation)


def _compare(got: Tensor, expected: Tensor, what: str) -> None:
    got, expected = got.float(), expected.float()
    error = float(((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not error <= _TOLERANCE:
        raise UnavailableError(f"its {what} differs from the reference on this card (relative error {error:.3g})")


def check_linear(kernel: LinearKernel, kind: DispatchKey) -> None:
    reference = eager.linear_kernels(kind)["eager"]
    weight = random_weight(kind, 400, 6 * 256 if kind.rotation == 256 else 320)
    bias = (_normal(kind.device, 400) * 0.01).to(kind.dtype)
    for m in (1, 3, 20, 60, 300):
        x = _normal(kind.device, m, weight.shape[1])
        x[1:2] = x[1:2].sign() * 60_000  # overflows a rotation in FP16
        x[2:3] = 0
        x = x.to(kind.dtype)
        _compare(kernel(x, weight, bias, None), reference(x, weight, bias, None), "result")


def check_decode(backend: ModuleType, kind: DispatchKey) -> None:
    weight = random_weight(kind, 40, 5 * kind.rotation)
    if not torch.equal(backend.decode(weight), eager.decode(weight)):
        raise UnavailableError("its decoder differs from the reference on this card")


def check_fit_groups(backend: ModuleType, kind: DispatchKey) -> None:
    rotated = _normal(kind.device, 8, 1280)
    scales = rotated.abs().amax(dim=1)[None] / 127
    got, expected = (module.fit_groups(rotated, scales, 16, True, None) for module in (backend, eager))
    _compare(got.sums[..., 0], expected.sums[..., 0], "search")
    _compare(got.codes, expected.codes, "search")


def check_head_norm(backend: ModuleType, kind: DispatchKey) -> None:
    heads, weight = _normal(kind.device, 2, 9, 3, 128).to(kind.dtype).transpose(1, 2), _normal(kind.device, 128)
    got, expected = (module.head_norm(heads, weight.to(kind.dtype), 1e-6) for module in (backend, eager))
    _compare(got, expected, "norm")


def time_linear(kernels: dict[str, LinearKernel], kind: DispatchKey, m: int, wide: bool) -> dict[str, float]:
    """Each kernel's cost in microseconds on m rows of a typical layer."""
    n, k = 10240 if wide else 4096, 4096 if kind.rotation == 256 else 1344
    weight, x = random_weight(kind, n, k), _normal(kind.device, m, k).to(kind.dtype)
    # In a model, other layers push this weight out of the cache between two calls.
    evictor = weight.codes.new_empty(torch.cuda.get_device_properties(kind.device).L2_cache_size)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    host = dict.fromkeys(kernels, math.inf)
    costs: dict[str, list[float]] = {name: [] for name in kernels}
    for _ in range(5):
        for name, kernel in kernels.items():
            evictor.zero_()
            torch.cuda._sleep(1_000_000)  # lets the host run ahead, so that the events time the GPU alone
            start.record()
            began = time.perf_counter()
            kernel(x, weight, None, None)
            host[name] = min(host[name], time.perf_counter() - began)
            end.record()
            end.synchronize()
            costs[name].append(start.elapsed_time(end) * 1e3)
    # Host time mostly hides behind earlier GPU work, so it counts for a quarter.
    return {name: statistics.median(samples) + host[name] * 1e6 / 4 for name, samples in costs.items()}
