"""No node runs or saves a damaged file."""

import pytest
from support import convert, header_of, needs_host, save, zero_some_weights

needs_host()

import comfy.sd
import comfy.utils
from host_support import small, stock_model

from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.ops import W6A8Error

DAMAGED = r"made\.safetensors: it is damaged: the checksum is wrong for "


@pytest.fixture
def flux(folders):
    return save(small("flux"), folders / "diffusion_models" / "flux.safetensors")


@pytest.fixture
def damaged(flux):
    assert convert(flux, "-o", flux.with_stem("made"), "--format", "int8") == 0
    return zero_some_weights(flux.with_stem("made"))


def load(unet_name="flux.safetensors", **inputs):
    return W6A8ModelLoader.execute(unet_name=unet_name, **inputs)


@pytest.mark.parametrize("inputs", [{}, {"format": "w6a8"}, {"format": "w6a8", "cache": "off"}])
def test_a_loader_refuses_a_damaged_file(damaged, folders, inputs):
    with pytest.raises(W6A8Error, match=DAMAGED):
        load(damaged.name, **inputs)
    assert not list(folders.glob("w6a8_cache/*"))


def test_a_loader_refuses_it_under_another_extension(damaged):
    with pytest.raises(W6A8Error, match=r"made\.bin: it is damaged"):
        load(damaged.rename(damaged.with_suffix(".bin")).name)


def test_apply_refuses_a_damaged_file(damaged):
    with pytest.raises(W6A8Error, match=DAMAGED):
        W6A8Apply.execute(model=stock_model(), file=f"diffusion_models/{damaged.name}")


@pytest.mark.parametrize("node", [W6A8Apply, W6A8QuantizeModel, W6A8Save])
def test_what_a_stock_loader_made_of_a_damaged_file_is_refused(damaged, folders, node):
    with pytest.raises(W6A8Error, match=DAMAGED):
        node.execute(model=comfy.sd.load_diffusion_model(str(damaged)))
    assert not list((folders / "output").rglob("*.safetensors"))


def test_save_leaves_out_what_a_trainer_wrote_and_names_it(flux, folders):
    save(small("flux"), flux, {"ss_training_comment": "mine", "modelspec.title": "Fox"})
    result = W6A8Save.execute(model=load()[0]).ui
    assert header_of(folders / "output" / result["text"][0]).keys() == {"modelspec.title", "comfy_w6a8"}
    assert result["advice"][0].endswith("left out: ss_training_comment.")
