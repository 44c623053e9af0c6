"""All that can be said of a family. Lists of names have spaces between them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from .naming import Naming


class Memory(NamedTuple):
    """ComfyUI's estimate of the VRAM that a run needs beside the weights."""

    factor: float
    pixels: int = 8  # along a side of one latent position
    frames: int = 0  # in one latent position; 0 for a model that makes pictures
    width_of: str = ""  # the end of a weight's name. `factor` is then for each of its columns
    fused_share: float = 1.0  # what is left of it in fused blocks
    marked_by: tuple[str, int | None] | None = None  # the end of a weight's name, and its rows


class Tokenizer(NamedTuple):
    """One that ComfyUI expects inside the model file."""

    tensor: str
    file: str
    is_needed: Callable[[Mapping[str, tuple[int, ...]]], bool]  # given the shapes of the tensors


class Family(NamedTuple):
    name: str
    signature: str = ""  # the end of one tensor's name, as a regex; what precedes it is the model's prefix

    # These hold for a model that has the signature.
    keep: str = ""  # a regex for the layers in blocks that are not quantized
    int8: str = ""  # a regex for large, sensitive layers, which never get fewer than 8 bits. It wins over `keep`
    int8_needs: str = ""  # a tensor without which `int8` does not hold
    needs: str = ""  # tensors that ComfyUI cannot load it without
    memory: tuple[Memory, ...] = ()  # the first that fits
    is_text_encoder: bool = False
    columns_unread: Callable[[str, Collection[str]], bool] = lambda layer, names: False  # despite `columns_read`

    # These hold for every model with such names, because ComfyUI treats a family's many relatives alike.
    columns_read: str = ""  # layers whose number of columns comfy/model_detection.py reads. Packing changes it
    rows_read: str = ""  # those whose number of rows it reads, and that NVFP4 and MXFP8 may pad
    config_overrules: Mapping[str, str] = {}  # a layer of `columns_read`, and the setting that is read in its place
    plain: str = ""  # a regex for the layers that ComfyUI builds as plain torch layers
    split: str = ""  # a regex for the layers that it splits while loading
    namings: tuple[Naming, ...] = ()
    tokenizers: tuple[Tokenizer, ...] = ()  # the first that is needed
