"""The picture of a latent, as a file that the browser can show."""

from __future__ import annotations

import uuid
from pathlib import Path
from typing import Any

import folder_paths
import torch
from PIL import Image

from ...ops.errors import W6A8Error


def _visual(latent: Any) -> Any:
    return latent.unbind()[0] if latent.is_nested else latent  # the rest is sound


def check_fits(vae: Any, model: Any) -> None:
    ours, theirs = vae.latent_channels, model.get_model_object("latent_format").latent_channels
    if ours != theirs:
        problem = f"the VAE takes latents of {ours} channels, and these models make {theirs}"
        raise W6A8Error(problem, "Connect the VAE of this model, or none")


def save(vae: Any, latent: Any) -> str:
    """The first picture of a batch, or the middle frame of a video. Returns its name in ComfyUI's temp folder."""
    frames = vae.decode(_visual(latent)[:1])
    if frames.dim() < 4:
        raise W6A8Error("this VAE makes no pictures", "Disconnect the input vae")
    frames = frames.flatten(end_dim=-4)
    pixels = (255 * frames[len(frames) // 2].float().nan_to_num().clamp(0, 1)).round().to("cpu", torch.uint8)
    path = Path(folder_paths.get_temp_directory(), f"w6a8_compare_{uuid.uuid4().hex}.png")
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.numpy()).save(path)
    return path.name
