"""What to call a model in a report. A MODEL does not know its file, but the workflow does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import folder_paths
from comfy_execution.graph_utils import is_link

_MODEL_FILES = (*folder_paths.supported_pt_extensions, ".gguf", ".index.json")


def lineage(prompt: Mapping[str, Any], node_id: str, input_name: str) -> str:
    """The files and nodes that lead to an input such as model_a, from the loader on."""
    kind, steps = input_name.partition("_")[0], []
    link = prompt.get(node_id, {}).get("inputs", {}).get(input_name)
    while is_link(link) and link[0] in prompt:
        node = prompt[link[0]]
        inputs = node["inputs"]
        files = [value for value in inputs.values() if isinstance(value, str) and value.lower().endswith(_MODEL_FILES)]
        title = node.get("_meta", {}).get("title", node["class_type"])
        steps.append(f"{title}: {', '.join(files)}" if files else title)
        link = next((value for name, value in inputs.items() if name.startswith(kind) and is_link(value)), None)
    return " → ".join(reversed(steps))
