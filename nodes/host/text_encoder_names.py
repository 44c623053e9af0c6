"""ComfyUI renames some text encoders while it loads them, and needs the old names back to recognise the file."""

from __future__ import annotations

_QWEN3_VL = {"model.lm_head.": "model.lm_head.", "model.": "model.language_model.", "visual.": "model.visual."}


def file_names(names: list[str]) -> dict[str, str]:
    """For each tensor of a loaded text encoder, its name in a file."""
    deepstack = "visual.deepstack_merger_list.0.norm.weight" in names
    hybrid = "model.layers.0.linear_attn.A_log" in names
    if not hybrid and not (deepstack and "model.layers.49.self_attn.q_proj.weight" not in names):
        return {name: name for name in names}
    return {
        name: next((new + name.removeprefix(old) for old, new in _QWEN3_VL.items() if name.startswith(old)), name)
        for name in names
    }
