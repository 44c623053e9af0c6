"""A small trained Flux: its prompts, its sampler and its pictures.

It is ComfyUI's own Flux class with 27 million weights, trained to draw 64 x 64 crops of twelve of scikit-image's
photographs. A "prompt" is a fixed random embedding, which stands for one photograph at one of four zooms.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

PHOTOGRAPHS, ZOOMS = 12, 4
_SHIFT = 3
_BATCH = 4  # pictures in a pass
_TURNS = 3  # a picture's step error is taken at every third step


def prompts() -> tuple[Tensor, Tensor]:
    """The text tokens [48, 8, 256] and the pooled vectors [48, 768]."""
    chance, count = numpy.random.RandomState(0), PHOTOGRAPHS * ZOOMS
    tokens, pooled = chance.standard_normal((count, 8, 256)), chance.standard_normal((count, 768))
    return torch.from_numpy(tokens).float(), torch.from_numpy(pooled).float()


def to_latent(pixels: Tensor) -> Tensor:
    """[B, 3, 64, 64] from -1 to 1, as [B, 16, 32, 32]. The last four channels are the grey picture."""
    return 2 * nn.functional.pixel_unshuffle(torch.cat([pixels, pixels.mean(1, keepdim=True)], 1), 2)


def to_pixels(latent: Tensor) -> Tensor:
    return (nn.functional.pixel_shuffle(latent, 2)[:, :3] / 2).clamp(-1, 1)


def psnr(got: Tensor, expected: Tensor) -> Tensor:
    """Of each picture, in dB, from latents."""
    return 10 * (4 / (to_pixels(got) - to_pixels(expected)).square().mean(dim=(1, 2, 3))).log10()


class Path(NamedTuple):
    latents: Tensor  # [steps + 1, pictures, 16, 32, 32]
    velocities: Tensor  # [steps, pictures, 16, 32, 32]


class Pictures:
    """Each photograph once for every seed. Four seeds in a row share no prompt."""

    def __init__(self, seeds: list[int], steps: int = 10) -> None:
        chosen = [photo * ZOOMS + (photo + seed) % ZOOMS for seed in seeds for photo in range(PHOTOGRAPHS)]
        self.tokens, self.pooled = (part[chosen] for part in prompts())
        generators = (torch.Generator().manual_seed(seed) for seed in seeds)
        self.noise = torch.cat([torch.randn(PHOTOGRAPHS, 16, 32, 32, generator=chance) for chance in generators])
        times = torch.linspace(1, 0, steps + 1)
        self.sigmas = _SHIFT * times / (1 + (_SHIFT - 1) * times)

    def _velocity(self, model: Any, latent: Tensor, sigma: Tensor, chosen: slice = slice(None)) -> Tensor:
        latent, denoised = latent[chosen], []
        for batch in zip(*(t.split(_BATCH) for t in (latent, self.tokens[chosen], self.pooled[chosen])), strict=True):
            x, tokens, pooled = (part.to(model.load_device) for part in batch)
            sigmas = sigma.to(x.device).expand(len(x))
            denoised.append(model.model.apply_model(x, sigmas, c_crossattn=tokens, y=pooled).cpu())
        return (latent - torch.cat(denoised)) / sigma

    def sample(self, model: Any) -> Path:
        """Euler steps at CFG 1, with a MODEL that is on its device."""
        latents, velocities = [self.noise], []
        for sigma, step in zip(self.sigmas, self.sigmas.diff(), strict=False):
            velocities.append(self._velocity(model, latents[-1], sigma))
            latents.append(latents[-1] + step * velocities[-1])
        return Path(torch.stack(latents), torch.stack(velocities))

    def step_error(self, model: Any, reference: Path) -> float:
        """The mean relative L2 error of a prediction on the reference's own path. The pictures take turns."""
        errors = []
        for step, velocities in enumerate(reference.velocities):
            chosen = slice(step % _TURNS, None, _TURNS)
            got = self._velocity(model, reference.latents[step], self.sigmas[step], chosen)
            errors.append((got - velocities[chosen]).norm() / velocities[chosen].norm())
        return float(torch.stack(errors).mean())
