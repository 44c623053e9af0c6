"""Follow a model through a prompt: where it came from, and whether its recording ends before that is read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import folder_paths
from comfy_execution.graph_utils import is_link

import nodes as comfy_nodes

from ...ops.errors import W6A8Error, listed

Prompt = Mapping[str, Mapping[str, Any]]
_CARRIERS = {"MODEL", "CLIP", "GUIDER", "BASIC_PIPE", "*", "COMFY_MATCHTYPE_V3"}  # may hold the recorded network
_MODEL_FILES = (*folder_paths.supported_pt_extensions, ".gguf", ".index.json")


def _links(node: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    return ((v[0], v[1]) for v in node["inputs"].values() if isinstance(v, list) and len(v) == 2 and type(v[0]) is str)


def _outputs(node: Mapping[str, Any]) -> list[str]:
    return list(map(str, vars(comfy_nodes)["NODE_CLASS_MAPPINGS"][node["class_type"]].RETURN_TYPES))


def nearest_pack_nodes(prompt: Prompt, node_id: str) -> list[str]:
    """The node itself if it is the pack's. Otherwise the last one on the way of each model that it is given."""
    found, seen, waiting = [], set(), [(node_id, "")]
    while waiting:
        current, kind = step = waiting.pop()
        if step in seen or current not in prompt:
            continue
        seen.add(step)
        if prompt[current]["class_type"].startswith("W6A8"):
            found.append(current)
            continue
        other = {"MODEL": "CLIP", "CLIP": "MODEL"}.get(kind)  # a LoRA loader passes both, side by side
        for parent, slot in _links(prompt[current]):
            kinds = _outputs(prompt[parent]) if parent in prompt else []
            if slot < len(kinds) and kinds[slot] in _CARRIERS and kinds[slot] != other:
                waiting.append((parent, kinds[slot] if kinds[slot] in ("MODEL", "CLIP") else kind))
    return sorted(set(found))


def upstream(prompt: Prompt, node_id: str, input_name: str) -> Iterator[Mapping[str, Any]]:
    """The nodes that lead to an input such as model_a, back to the loader."""
    kind, link = input_name.partition("_")[0], prompt.get(node_id, {}).get("inputs", {}).get(input_name)
    while is_link(link) and link[0] in prompt:
        yield (node := prompt[link[0]])
        link = next((value for name, value in node["inputs"].items() if name.startswith(kind) and is_link(value)), None)


def lineage(prompt: Prompt, node_id: str, input_name: str) -> str:
    """What to call a model, which does not know its file: those nodes and their files, from the loader on."""
    steps = []
    for node in upstream(prompt, node_id, input_name):
        values = node["inputs"].values()
        files = [value for value in values if isinstance(value, str) and value.lower().endswith(_MODEL_FILES)]
        title = node.get("_meta", {}).get("title", node["class_type"])
        steps.append(f"{title}: {', '.join(files)}" if files else title)
    return " → ".join(reversed(steps))


def _ancestors(prompt: Prompt, node_id: str) -> set[str]:
    found: set[str] = set()
    waiting = [node_id]
    while waiting:
        fresh = {parent for parent, _ in _links(prompt[waiting.pop()]) if parent in prompt} - found
        found |= fresh
        waiting += fresh
    return found


def _runners(prompt: Prompt, start: tuple[str, int], result: str) -> set[str]:
    """The nodes that get the network from the output `start`, and make a `result` with it."""
    carrying, runners, count = {start}, set(), 0
    while count < len(carrying):
        count = len(carrying)
        for node_id, node in prompt.items():
            if not carrying.isdisjoint(_links(node)):
                kinds = _outputs(node)
                own = "MODEL" if result == "CONDITIONING" else "CLIP"  # a LoRA loader passes both, side by side
                carrying |= {(node_id, slot) for slot, kind in enumerate(kinds) if kind in _CARRIERS - {own}}
                if result in kinds:
                    runners.add(node_id)
    return runners


def _recorders(prompt: Prompt, name: str, clip: bool) -> set[str]:
    """The nodes that add to the calibration `name`. A linked name cannot be read here, and counts as the same."""
    found: set[str] = set()
    for node_id, node in prompt.items():
        recorded = node["inputs"].get("name")
        is_other = isinstance(recorded, str) and recorded.strip().casefold() != name.casefold()
        if node["class_type"] == "W6A8Calibrate" and not is_other:
            found |= _runners(prompt, (node_id, int(clip)), "CONDITIONING" if clip else "LATENT")
    return found


def _named(prompt: Prompt, node_id: str) -> str:
    return f"{prompt[node_id].get('_meta', {}).get('title', prompt[node_id]['class_type'])} (node {node_id})"


def _remedy(prompt: Prompt, reader: str, recorders: set[str]) -> str:
    """`after` takes one link, so that must come from a node which waits for all the `recorders`."""
    inputs = {name: value for name, value in prompt[reader]["inputs"].items() if name != "after"}
    awaited = recorders - _ancestors({**prompt, reader: {"inputs": inputs}}, reader)
    reach = {node_id: _ancestors(prompt, node_id) | {node_id} for node_id in prompt}
    fitting = [one for one in prompt if awaited <= reach[one] and reader not in reach[one] and _outputs(prompt[one])]
    if not fitting:
        return "Mute this node while you record. Then unmute it, and bypass the Calibrate node"
    earliest = min(fitting, key=lambda node_id: len(reach[node_id]))
    return f"Connect an output of {_named(prompt, earliest)} to this node's `after` input, or bypass the Calibrate node"


def require_recording_done(prompt: Prompt | None, reader: str, name: str, clip: bool) -> None:
    """Refuse unless each node of this run that records under `name` comes before `reader`, or uses its result.

    ComfyUI runs unconnected branches in any order.
    """
    if not prompt or reader not in prompt:
        return
    recorders = {one for one in _recorders(prompt, name, clip) if reader not in _ancestors(prompt, one)}
    if late := sorted(recorders - _ancestors(prompt, reader)):
        who = f"{listed([_named(prompt, one) for one in late])} {'record' if late[1:] else 'records'}"
        problem = f"the calibration {name!r} may not be complete yet, because {who} into it in this same run"
        raise W6A8Error(problem, _remedy(prompt, reader, recorders))
