"""Some of them with their released widths and all blocks, at about 4,096 tokens."""

from __future__ import annotations

from ..families import Size

_SD3_LARGE = {
    "depth": 38, "adm_in_channels": 256, "num_patches": 192**2, "pos_embed_max_size": 192,
    "x_block_self_attn_layers": [],
    "context_embedder_config": {"target": "torch.nn.Linear", "params": {"in_features": 4096, "out_features": 2432}},
}  # fmt: skip

WHOLE = {
    "ernie": Size({}, (128, 64, 64), (256, 3072), detected=False),
    "lens": Size({}, (128, 64, 64), (256, 4 * 2880), detected=False),
    "joy_image": Size({}, (16, 1, 128, 128), (256, 4096), detected=False),
    "aura_flow": Size({"max_seq": 64 * 64}, (4, 128, 128), (256, 2048), detected=False),
    "sd3": Size(_SD3_LARGE, (16, 128, 128), (154, 4096), detected=False),
    "kandinsky5": Size({}, (16, 3, 64, 96), (256, 3584), detected=False),
}
