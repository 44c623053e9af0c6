"""A quantize node must not read statistics that another branch of the same run still records."""

import re

import pytest
from support import needs_host

needs_host()

import nodes
from comfy_w6a8.nodes.definitions.calibrate import W6A8Calibrate
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.host.workflow import require_recording_done
from comfy_w6a8.ops import W6A8Error


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    for node in (W6A8Calibrate, W6A8QuantizeModel):
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, node.__name__, node)


def check(name="mine", model="load", clip=False, more=None, **quantize):
    graph = {
        "load": ("CheckpointLoaderSimple", {}),
        "calibrate": ("W6A8Calibrate", {"name": name, "model": ["load", 0], "clip": ["load", 1]}),
        "lora": ("LoraLoader", {"model": ["calibrate", 0], "clip": ["calibrate", 1]}),
        "text": ("CLIPTextEncode", {"clip": ["lora", 1]}),
        "first": ("KSampler", {"model": ["lora", 0], "positive": ["text", 0]}),
        "second": ("KSampler", {"model": ["lora", 0], "latent_image": ["first", 0]}),
        "quantize": ("W6A8QuantizeModel", {"model": [model, 0]} | quantize),
        "use": ("KSampler", {"model": ["quantize", 0], "positive": ["text", 0]}),
    }
    prompt = {key: {"class_type": kind, "inputs": inputs} for key, (kind, inputs) in (graph | (more or {})).items()}
    require_recording_done(prompt, "quantize", "mine", clip)


@pytest.mark.parametrize(
    ("graph", "late"),
    [
        ({}, "first"),
        ({"name": " Mine"}, "first"),
        ({"name": ["load", 2]}, "first"),
        ({"after": ["first", 0]}, "second"),
        ({"clip": True}, "text"),
    ],
)
def test_a_recording_that_may_come_later_is_named(graph, late):
    with pytest.raises(W6A8Error, match=rf"\(node {late}\).*`after`"):
        check(**graph)


@pytest.mark.parametrize(
    "change", [{"name": "other"}, {"after": ["second", 0]}, {"after": ["second", 0], "model": "lora"}]
)
def test_sound_orders_pass(change):
    with pytest.raises(W6A8Error):
        check()
    check(**change)


BESIDE = {"third": ("KSampler", {"model": ["calibrate", 0], "positive": ["text", 0]})}
JOINED = BESIDE | {
    "blend": ("LatentBlend", {"samples1": ["second", 0], "samples2": ["third", 0]}),
    "decode": ("VAEDecode", {"samples": ["blend", 0]}),
}
NEGATIVE = {
    "negative": ("CLIPTextEncode", {"clip": ["lora", 1]}),
    "first": ("KSampler", {"model": ["load", 0], "positive": ["text", 0], "negative": ["negative", 0]}),
}


@pytest.mark.parametrize(
    ("graph", "named"),
    [
        ({}, "second"),
        ({"more": JOINED}, "blend"),
        ({"more": JOINED, "after": ["third", 0]}, "blend"),
        ({"more": NEGATIVE, "clip": True}, "first"),
    ],
)
def test_connecting_the_node_that_the_error_names_ends_the_error(graph, named):
    with pytest.raises(W6A8Error) as refusal:
        check(**graph)
    assert re.findall(r"\(node (\w+)\)", refusal.value.remedy) == [named]
    check(**graph | {"after": [named, 0]})


def test_where_no_one_link_can_do_it_the_error_does_not_ask_for_one():
    with pytest.raises(W6A8Error, match=r"\(node second\), KSampler \(node third\) record .*Mute this node") as refusal:
        check(more=BESIDE)
    assert "after" not in refusal.value.remedy
