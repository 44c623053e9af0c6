"""Nodes for `Editor.build`, and words of their results."""

LOADER = ("W6A8ModelLoader", {"unet_name": "flux1-dev.safetensors"})
MODEL = {"model": ["loader", 0]}
INSPECT = ("W6A8Inspect", MODEL)

LOADED = "13 of 21 layers quantized ("
REPORT = "Where the bytes are"
MARKUP = '<img src=x onerror="window.injected=1">'

VALUES = """() => Object.fromEntries(app.graph.nodes.map((node) =>
    [node.id, (node.widgets ?? []).filter((widget) => widget.serialize !== false).map((widget) => widget.value)]))"""
