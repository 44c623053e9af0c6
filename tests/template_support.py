"""The templates in example_workflows, as the editor reads them."""

import json

from testbed import ROOT

TEMPLATES = {path.stem: json.loads(path.read_bytes()) for path in sorted((ROOT / "example_workflows").glob("*.json"))}
_WIDGETS = ("COMBO", "COMFY_DYNAMICCOMBO_V3", "INT", "FLOAT", "FLOAT,INT", "STRING", "BOOLEAN")


def model_files(workflow):
    """The name, url and directory of each file that the editor offers to download."""
    return [file for node in workflow["nodes"] for file in node["properties"].get("models", ())]


def _widgets(definition):
    """In the order of a node's values. None stands for the control that follows a seed."""
    for name, (kind, *options) in (
        definition["input"].get("required", {}) | definition["input"].get("optional", {})
    ).items():
        if isinstance(kind, list) or kind in _WIDGETS:
            yield name
            if options and options[0].get("control_after_generate"):
                yield None


def as_prompt(workflow, definitions):
    """`definitions` is the server's /object_info. An input that is newer than the template is left out."""
    sources = {link: [str(node), slot] for link, node, slot, *_ in workflow["links"]}
    prompt = {}
    for node in workflow["nodes"]:
        if node["type"] == "MarkdownNote":
            continue
        definition, values = definitions[node["type"]], node["widgets_values"]
        names = list(_widgets(definition))[: len(values)]
        inputs = {name: value for name, value in zip(names, values, strict=True) if name}
        inputs |= {slot["name"]: sources[slot["link"]] for slot in node["inputs"] if slot["link"]}
        assert inputs.keys() <= {name for names in definition["input_order"].values() for name in names}, node["type"]
        prompt[str(node["id"])] = {"class_type": node["type"], "inputs": inputs}
    return prompt
