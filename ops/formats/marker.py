"""The `comfy_quant` tensor, by which ComfyUI knows a quantized layer: a JSON object, as bytes."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..bounded_json import PAST_LIMIT, parse_object
from ..errors import REDOWNLOAD, W6A8Error
from .entry import Entry

MARKER = "comfy_quant"
WEIGHT_ONLY = "full_precision_matrix_mult"  # the key that forbids rounding the layer's activations
MAX_MARKER_BYTES = 65_536


def marker_tensor(marker: Mapping[str, Any]) -> Tensor:
    return torch.frombuffer(bytearray(json.dumps(marker).encode()), dtype=torch.uint8)


def parse_marker(tensor: Tensor) -> dict[str, Any]:
    raw = tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if tensor.numel() else b""
    return parse_object(raw, f"its {MARKER} marker", REDOWNLOAD)


def read_marker(entry: Entry) -> dict[str, Any]:
    if entry.spec.nbytes > MAX_MARKER_BYTES:
        raise W6A8Error(f"its {MARKER} marker is past the limit of {MAX_MARKER_BYTES:,} bytes", PAST_LIMIT)
    return parse_marker(entry.read())
