"""tests/browser follows a warning from a sampler to the page."""

import threading

import pytest
from support import needs_host

needs_host()

from comfy_api.latest import io

import nodes as comfy_nodes
from comfy_w6a8.kernels.log import warn_once
from comfy_w6a8.nodes.extension import NODES
from comfy_w6a8.nodes.host import notices
from comfy_w6a8.nodes.host.workflow import nearest_pack_nodes


def test_a_warning_is_logged_once_but_is_in_the_result_of_every_run(warnings_said):
    @notices.shown
    def execute():
        reader = threading.Thread(target=warn_once, args=("a_file.gguf is odd.",))
        reader.start()
        reader.join()
        for _ in range(3):
            warn_once("the kernel failed.")
        return io.NodeOutput(ui={"text": ["Done"]})

    for _ in range(2):
        assert execute().ui == {"text": ["Done"], "warnings": ["a_file.gguf is odd.", "The kernel failed."]}
    assert len(warnings_said()) == 2


def test_a_node_that_fails_leaves_no_warning_to_the_next():
    @notices.shown
    def execute(fail):
        if fail:
            notices.warn("about to fail.")
            raise KeyError
        return io.NodeOutput()

    with pytest.raises(KeyError):
        execute(True)
    assert execute(False).ui is None


def test_a_later_warning_goes_to_the_node_that_gave_the_model(monkeypatch):
    for node in NODES:
        monkeypatch.setitem(comfy_nodes.NODE_CLASS_MAPPINGS, node.define_schema().node_id, node)
    graph = {
        "model": ("W6A8ModelLoader", {}),
        "clip": ("W6A8TextEncoderLoader", {}),
        "lora": ("LoraLoader", {"model": ["model", 0], "clip": ["clip", 0]}),
        "text": ("CLIPTextEncode", {"clip": ["lora", 1]}),
        "sampler": ("KSampler", {"model": ["lora", 0], "positive": ["text", 0]}),
        "decode": ("VAEDecode", {"samples": ["sampler", 0]}),
    }
    prompt = {name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in graph.items()}
    found = {name: nearest_pack_nodes(prompt, name) for name in ("sampler", "text", "clip", "decode")}
    assert found == {"sampler": ["model"], "text": ["clip"], "clip": ["clip"], "decode": []}
