"""The size of five text encoders, planned from the shapes of ComfyUI's classes, beside GGUF Q6_K."""

from __future__ import annotations

from testbed import comfyui
from testbed.released_shapes import encoder_sizes, encoders

from .timing import print_table


def main() -> None:
    comfyui.start()
    rows = []
    for name, build in encoders().items():
        dense, packed, q6_k = encoder_sizes(build())
        rows.append([name, *(f"{size / 1e9:.2f}" for size in (dense, packed, q6_k)), f"{packed / q6_k:.3f}"])
    print_table(["Model", "BF16, GB", "This pack", "GGUF Q6_K", "Against Q6_K"], rows)


if __name__ == "__main__":
    main()
