"""Train the small Flux that `benchmarks.pictures` measures. It needs scikit-image."""

from __future__ import annotations

import argparse
import importlib.metadata
import math
import time
from pathlib import Path

import numpy
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import Tensor, nn

from testbed import comfyui

from . import small_flux

_PHOTOGRAPHS = (
    "astronaut.png", "coffee.png", "rocket.jpg", "brick.png", "coins.png", "hubble_deep_field.jpg",
    "chelsea.png", "motorcycle_left.png", "camera.png", "grass.png", "ihc.png", "retina.jpg",
)  # fmt: skip
_SIDES, _CROP = (80, 112, 160, 224), 64  # of a photograph at each zoom, and of a picture
_WIDTH = 512
_CONFIG = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 768, "context_in_dim": 256, "hidden_size": _WIDTH,
    "mlp_ratio": 4.0, "num_heads": 4, "depth": 1, "depth_single_blocks": 4, "axes_dim": [16, 56, 56], "theta": 10000,
    "patch_size": 2, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": [],
}  # fmt: skip
_LEARNING_RATE, _WARM_UP = 8e-4, 200


class Crops:
    def __init__(self, device: str) -> None:
        package, sides = importlib.metadata.distribution("scikit-image"), _SIDES * len(_PHOTOGRAPHS)
        canvas = torch.zeros(len(sides), max(sides), max(sides), 3)
        for prompt, side in enumerate(sides):
            photo = Image.open(str(package.locate_file(f"skimage/data/{_PHOTOGRAPHS[prompt // len(_SIDES)]}")))
            pixels = numpy.array(photo.convert("RGB").resize((side, side), Image.Resampling.LANCZOS))
            canvas[prompt, :side, :side] = torch.from_numpy(pixels) / 127.5 - 1
        self._canvas, self._corners = canvas.to(device), torch.tensor(sides, device=device) - _CROP + 1

    def of(self, prompts: Tensor) -> Tensor:
        """A random one for each prompt, as a latent."""
        corners = (torch.rand(2, len(prompts), device=prompts.device) * self._corners[prompts]).long()
        rows, columns = corners[..., None] + torch.arange(_CROP, device=prompts.device)
        pixels = self._canvas[prompts[:, None, None], rows[:, :, None], columns[:, None]]
        return small_flux.to_latent(pixels.permute(0, 3, 1, 2))


def _untrained() -> nn.Module:
    import comfy.model_management
    from comfy.ldm.flux.model import Flux

    comfy.model_management.in_training = True
    model: nn.Module = Flux(**_CONFIG, operations=nn)
    for name, weight in model.named_parameters():
        if "mod.lin" in name or "modulation" in name.lower() or "final_layer.linear" in name:
            nn.init.zeros_(weight)
    return model


def _saved_for_backward(tensor: Tensor) -> Tensor:
    """ComfyUI's blocks add to their streams in place, so the backward pass needs copies of those."""
    return tensor.clone() if tensor.shape[2:] == (_WIDTH,) else tensor


def train(seconds: float) -> nn.Module:
    device, batch = ("cuda", 128) if torch.cuda.is_available() else ("cpu", 2)
    torch.manual_seed(0)
    crops, model = Crops(device), _untrained().to(device)
    tokens, pooled = (part.to(device) for part in small_flux.prompts())
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.01, fused=device == "cuda")

    began, step = time.monotonic(), 0
    while (done := (time.monotonic() - began) / seconds) < 1:
        step += 1
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min(step / _WARM_UP, 1) * (1 + math.cos(math.pi * done)) / 2
        prompts = torch.randint(len(tokens), (batch,), device=device)
        clean = crops.of(prompts)
        noise, sigmas = torch.randn_like(clean), (torch.randn(batch, device=device) * 1.3 + 1).sigmoid()
        saving = torch.autograd.graph.saved_tensors_hooks(_saved_for_backward, lambda tensor: tensor)
        with torch.autocast(device, torch.bfloat16), saving:
            velocity = model(clean.lerp(noise, sigmas.view(-1, 1, 1, 1)), sigmas, tokens[prompts], pooled[prompts])
        loss = nn.functional.mse_loss(velocity.float(), noise - clean)
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 500 == 1:
            print(f"step {step}, loss {loss.item():.4f}", flush=True)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a .safetensors file")
    parser.add_argument("--seconds", type=float, default=200)
    arguments = parser.parse_args()
    comfyui.start()
    state = train(arguments.seconds).state_dict()
    save_file({name: weight.bfloat16().cpu() for name, weight in state.items()}, arguments.output)


if __name__ == "__main__":
    main()
