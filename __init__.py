"""6-bit weights on the INT8 GEMM (W6A8) for ComfyUI."""

import logging
import sys
from typing import Any

from .nodes.host import version_check

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    # Imported late: the command line and the library use this package without ComfyUI.
    from .nodes.extension import W6A8Extension

    return W6A8Extension()


if _comfyui := sys.modules.get("comfyui_version"):
    _kitchen = version_check.installed("comfy-kitchen") or "none"
    if _complaint := version_check.complaint({"ComfyUI": _comfyui.__version__, "comfy-kitchen": _kitchen}):
        logging.getLogger("comfy_w6a8").error(_complaint)
        NODE_CLASS_MAPPINGS: dict[str, Any] = {}  # ComfyUI then never calls the entry point
