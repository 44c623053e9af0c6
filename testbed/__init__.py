"""What tests and benchmarks share: a ComfyUI, and models with random weights.

Importing this makes the checkout importable as `comfy_w6a8`. Imported before torch, it also gives torch the allocator
that ComfyUI gives it. `PYTORCH_CUDA_ALLOC_CONF=backend:native` chooses the other.
"""

import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

if "torch" not in sys.modules:  # which reads it once, while it is imported
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")

if "comfy_w6a8" not in sys.modules:
    _spec = importlib.util.spec_from_file_location("comfy_w6a8", ROOT / "__init__.py")
    assert _spec and _spec.loader
    sys.modules["comfy_w6a8"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["comfy_w6a8"])

# With the checkout on the path, transformers would take its `kernels` folder for Hugging Face's package of that name.
sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
