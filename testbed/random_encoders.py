"""ComfyUI's real text encoders with random weights, in any size. `comfyui.start()` comes first."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import random_models

SMALL_T5 = {"d_model": 256, "d_ff": 512, "num_heads": 4, "num_layers": 2}
SMALL_QWEN3 = {
    "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 2,
    "num_key_value_heads": 1,
}  # fmt: skip


class Encoder(NamedTuple):
    state: dict[str, Tensor]
    name: str  # ComfyUI's
    config: dict[str, Any]  # what differs from the real model
    tokenizer: type
    model: Any  # from whether a state dict is quantized to the class that loads it

    def load(self, state: dict[str, Tensor] | None = None) -> Any:
        """As the stock loader does, once it has recognised a file by sizes that a small model lacks."""
        import comfy.sd
        import comfy.supported_models_base
        import comfy.utils

        state = dict(state or self.state)
        model = self.model(comfy.utils.detect_layer_quantization(state, ""))
        options = {f"{self.name}_model_config": self.config, "initial_device": torch.device("cpu")}
        target = comfy.supported_models_base.ClipTarget(self.tokenizer, model)
        return comfy.sd.CLIP(target, state_dict=[state], model_options=options)


def t5_xxl(device: str = "cpu", **config: Any) -> Encoder:
    """With prompts padded to 256 tokens, as for Flux and Mochi."""
    from comfy.text_encoders import genmo

    state = random_models.randomise(random_models.t5_module(**config), torch.float16, device)
    for name in state:
        if name.endswith(".q.weight"):  # T5 leaves it to training to keep attention scores small
            state[name] /= 8
    return Encoder(state, "t5xxl", config, genmo.MochiT5Tokenizer, lambda found: genmo.mochi_te(torch.float16, found))


def qwen3_4b(device: str = "cpu", **config: Any) -> Encoder:
    """Its head is its embedding, unless `lm_head` is true."""
    from comfy.text_encoders import llama, z_image

    state = random_models.randomise(llama.Qwen3_4B(config, None, **random_models.on_meta()), torch.bfloat16, device)
    return Encoder(state, "qwen3_4b", config, z_image.ZImageTokenizer, lambda found: z_image.te(torch.bfloat16, found))
