"""6-bit weights on the INT8 GEMM (W6A8) for ComfyUI."""

from typing import Any


async def comfy_entrypoint() -> Any:
    # Imported late: the command line and the library use this package without ComfyUI.
    from .nodes.extension import W6A8Extension

    return W6A8Extension()
