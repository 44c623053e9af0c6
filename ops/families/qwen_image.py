"""Qwen-Image, which ComfyUI runs under diffusers' names."""

from .family import Family, Memory

QWEN_IMAGE = Family(
    "Qwen-Image",
    r"transformer_blocks\.0\.img_mod\.1\.weight",
    keep=r"transformer_blocks\.0\.img_mod\.1$",
    needs="img_in.weight txt_in.weight proj_out.weight",
    memory=(Memory(1.8),),
    columns_unread=lambda layer, names: layer == "txt_in",
    columns_read="img_in",
)
QWEN_IMAGE_2_1 = Family("Qwen-Image 2.1", r"txt_in\.text_norm\.weight", memory=(Memory(6.0, pixels=16),))
