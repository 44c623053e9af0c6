"""Models that make sound."""

from __future__ import annotations

import pkgutil
from dataclasses import dataclass

import torch
from torch import Tensor

from ..families import Family
from ..random_models import on_meta, randomise
from .small import small

MODELS: dict[str, Family] = {}


@dataclass(frozen=True)
class StableAudio(Family):
    """ComfyUI builds it only from a file that also has the embedders of the sound's start and length."""

    def state(self, size: str = "small", device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Tensor]:
        from comfy.ldm.audio.embedders import NumberConditioner

        embedder = NumberConditioner(768, fourier_features_type=self.config["timestep_features_type"])
        numbers = ("seconds_total",) if self.host_config == "StableAudio3" else ("seconds_start", "seconds_total")
        return super().state(size, device, seed) | {
            f"conditioner.conditioners.{number}.{name}": torch.zeros(like.shape, dtype=torch.bfloat16, device=device)
            for number in numbers
            for name, like in embedder.state_dict().items()
        }


@dataclass(frozen=True)
class AceStep15(Family):
    """Its constructor reads a tensor's value, so it cannot be built on the meta device."""

    def state(self, size: str = "small", device: str | torch.device = "cpu", seed: int = 0) -> dict[str, Tensor]:
        config = self.config | self.sizes[size].config
        module = pkgutil.resolve_name(self.module)(**config, **on_meta() | {"device": "cpu"})
        return randomise(module, torch.bfloat16, str(device), seed)


_STABLE_AUDIO_MODULE = "comfy.ldm.audio.dit:AudioDiffusionTransformer"
_STABLE_AUDIO_SMALL = {"embed_dim": 256, "num_heads": 4, "depth": 2, "cond_token_dim": 128, "global_cond_dim": 256}

MODELS["stable_audio"] = StableAudio(
    "Stable Audio Open", _STABLE_AUDIO_MODULE, "StableAudio",
    {"audio_model": "dit1.0", "timestep_features_type": "learned"},
    small(_STABLE_AUDIO_SMALL, (64, 24), (8, 128)),
    lambda draw, size: {"global_embed": draw(256)},
)  # fmt: skip

MODELS["stable_audio3"] = StableAudio(
    "Stable Audio 3", _STABLE_AUDIO_MODULE, "StableAudio3",
    {
        "audio_model": "dit1.0", "timestep_features_type": "expo", "io_channels": 256, "project_cond_tokens": True,
        "global_cond_type": "adaLN", "global_cond_shared_embed": True, "local_add_cond_dim": 257,
        "norm_type": "rms_norm", "attn_kwargs": {"qk_norm": "rms", "differential": True},
    },
    small(_STABLE_AUDIO_SMALL | {"num_memory_tokens": 4}, (256, 24), (8, 128)),
    lambda draw, size: {"global_embed": draw(256), "local_add_cond": draw(257, 24)},
)  # fmt: skip

MODELS["ace_step"] = Family(
    "ACE-Step", "comfy.ldm.ace.model:ACEStepTransformer2DModel", "ACEStep",
    {"audio_model": "ace", "attention_head_dim": 128, "mlp_ratio": 2.5},
    small(
        {
            "num_attention_heads": 2, "num_layers": 2, "text_embedding_dim": 256, "lyric_encoder_vocab_size": 16,
            "max_position": 64, "ssl_latent_dims": [],
        },
        (8, 16, 24),
    ),
    lambda draw, size: {"speaker_embeds": draw(512), "lyric_token_idx": (draw(6).sigmoid() * 15).long()},
)  # fmt: skip

MODELS["ace_step_15"] = AceStep15(
    "ACE-Step 1.5", "comfy.ldm.ace.ace_step15:AceStepConditionGenerationModel", "ACEStep15",
    {"audio_model": "ace1.5"},
    small(
        {
            "hidden_size": 256, "intermediate_size": 512, "num_heads": 2, "num_kv_heads": 1, "num_dit_layers": 2,
            "encoder_hidden_size": 128, "encoder_intermediate_size": 256, "encoder_num_heads": 2, "fsq_dim": 128,
            "text_hidden_dim": 256, "num_lyric_layers": 1, "num_timbre_layers": 1, "num_tokenizer_layers": 1,
            "sliding_window": 4,
        },
        (64, 30),
    ),
    # Given codes spare the tokenizer, whose rounding to levels would turn a tiny difference into a large one.
    lambda draw, size: {
        "lyric_embed": draw(6, 256), "refer_audio": draw(*size.latent),
        "audio_codes": (draw(6).sigmoid() * 60000).long(),
    },
)  # fmt: skip
