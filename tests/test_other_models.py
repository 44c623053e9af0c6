"""Every model of ComfyUI 0.33 is built small, or has a reason why it is not."""

import pytest
from support import needs_host

needs_host()

import comfy.supported_models
import comfyui_version

from testbed.families import FAMILIES
from testbed.other_models import NOT_BUILT, OTHER_MODELS, SAME_NETWORK


@pytest.mark.skipif(not comfyui_version.__version__.startswith("0.33."), reason="the lists are those of ComfyUI 0.33")
def test_every_model_of_comfyui_is_built_or_has_a_reason():
    built = {family.host_config for family in (*FAMILIES.values(), *OTHER_MODELS.values())}
    assert built | set(NOT_BUILT) == {model.__name__ for model in comfy.supported_models.models}
    assert set(SAME_NETWORK) <= built
