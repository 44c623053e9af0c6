"""What to call a model in a report. A MODEL does not know its file, but the workflow does."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import folder_paths
from comfy_execution.graph_utils import is_link

_MODEL_FILES = (*folder_paths.supported_pt_extensions, ".gguf", ".index.json")


def upstream(prompt: Mapping[str, Any], node_id: str, input_name: str) -> Iterator[Mapping[str, Any]]:
    """The nodes that lead to an input such as model_a, back to the loader."""
    kind, link = input_name.partition("_")[0], prompt.get(node_id, {}).get("inputs", {}).get(input_name)
    while is_link(link) and link[0] in prompt:
        yield (node := prompt[link[0]])
        link = next((value for name, value in node["inputs"].items() if name.startswith(kind) and is_link(value)), None)


def lineage(prompt: Mapping[str, Any], node_id: str, input_name: str) -> str:
    """Those nodes and their files, from the loader on."""
    steps = []
    for node in upstream(prompt, node_id, input_name):
        values = node["inputs"].values()
        files = [value for value in values if isinstance(value, str) and value.lower().endswith(_MODEL_FILES)]
        title = node.get("_meta", {}).get("title", node["class_type"])
        steps.append(f"{title}: {', '.join(files)}" if files else title)
    return " → ".join(reversed(steps))
