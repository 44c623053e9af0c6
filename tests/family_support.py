"""Small models of each family with packed weights, for tests in a real ComfyUI."""

from functools import cache

import pytest
from host_support import load

from comfy_w6a8.nodes import patch_switches
from comfy_w6a8.nodes.loading.model_copy import take_over
from testbed.conversion import converted
from testbed.families import FAMILIES


@cache
def packed_state(name):
    return converted(FAMILIES[name].state())


def packed(name, fused=True, traced=False):
    """A `traced` model has no hand-written blocks."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(patch_switches.SWITCH, "written_blocks" if traced else "" if fused else "fused_blocks")
        take_over(model := FAMILIES[name].load(packed_state(name)))
    return model


def predict(name, model, batch=None, resident=1.0, **options):
    load(model, resident)
    inputs = FAMILIES[name].inputs(model, batch=batch)
    options = model.model_options["transformer_options"] | options
    return (model.model.apply_model(**inputs, transformer_options=options) - inputs["x"]).cpu()
