"""Models that make shapes in three dimensions."""

from __future__ import annotations

from ..families import Family
from .small import small

MODELS: dict[str, Family] = {}

MODELS["hunyuan3d"] = Family(
    "Hunyuan3D 2", "comfy.ldm.hunyuan3d.model:Hunyuan3Dv2", "Hunyuan3Dv2",
    {"image_model": "hunyuan3d2"},
    small({"hidden_size": 128, "num_heads": 2, "context_in_dim": 256, "depth": 2, "depth_single_blocks": 2}, (64, 24)),
)  # fmt: skip

# The last block takes a skip connection, and has a mixture of experts.
MODELS["hunyuan3d_21"] = Family(
    "Hunyuan3D 2.1", "comfy.ldm.hunyuan3dv2_1.hunyuandit:HunYuanDiTPlain", "Hunyuan3Dv2_1",
    {"image_model": "hunyuan3d2_1", "guidance_cond_proj_dim": None},
    small(
        {"hidden_size": 256, "num_heads": 2, "context_dim": 256, "depth": 3, "num_moe_layers": 1, "num_experts": 3},
        (64, 24),
    ),
)  # fmt: skip

# The camera is a second stream of the latent, as sound is in a video model.
MODELS["triposplat"] = Family(
    "TripoSplat", "comfy.ldm.triposplat.model:LatentSeqMMFlowModel", "TripoSplat",
    {"image_model": "triposplat"},
    small({"q_token_length": 24, "model_channels": 128, "cond_channels": 256, "num_blocks": 2}, (24, 16), audio=(1, 5)),
)  # fmt: skip
