"""No node runs or saves a damaged file, and no trouble with the cache gives a wrong model or none."""

import errno
import os
import shutil

import pytest
import torch
from support import convert, header_of, needs_host, save, zero_some_weights

needs_host()

import comfy.sd
import comfy.utils
from host_support import sample, small, stock_model

from comfy_w6a8.nodes.definitions.apply import W6A8Apply
from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel
from comfy_w6a8.nodes.definitions.save import W6A8Save
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.convert import load_cache
from comfy_w6a8.ops.files import output_file
from comfy_w6a8.ops.formats import OwnFormat

DAMAGED = r"made\.safetensors: it is damaged: the checksum is wrong for "


@pytest.fixture
def flux(folders, monkeypatch):
    monkeypatch.setattr(load_cache, "folder", lambda: folders / "cache")
    return save(small("flux"), folders / "diffusion_models" / "flux.safetensors")


@pytest.fixture
def damaged(flux):
    assert convert(flux, "-o", flux.with_stem("made"), "--format", "int8") == 0
    return zero_some_weights(flux.with_stem("made"))


def load(unet_name="flux.safetensors", **inputs):
    return W6A8ModelLoader.execute(unet_name=unet_name, **inputs)


def cached():
    return sorted(load_cache.folder().glob("*"))


@pytest.mark.parametrize("inputs", [{}, {"format": "w6a8"}, {"format": "w6a8", "cache": "1GB"}])
def test_a_loader_refuses_a_damaged_file(damaged, inputs):
    with pytest.raises(W6A8Error, match=DAMAGED):
        load(damaged.name, **inputs)
    assert not cached()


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


def finetune():
    return {name: tensor * 1.5 for name, tensor in small("flux").items()}


@pytest.mark.parametrize("trouble", ["damage", "another model's", "another source with the same times", "new code"])
def test_a_cached_file_that_is_not_right_is_made_again(flux, monkeypatch, trouble):
    load(cache="1GB")
    assert "Read from the cache" in load(cache="1GB").ui["text"][0]
    (own,) = cached()
    if trouble == "damage":
        zero_some_weights(own)
    elif trouble == "another model's":
        load(save(finetune(), flux.with_stem("tune")).name, cache="1GB")
        shutil.copy(cached()[1], own)
    elif trouble == "new code":
        monkeypatch.setattr(load_cache, "_quantizer_code", lambda: "another")
    else:
        times = flux.stat().st_atime_ns, flux.stat().st_mtime_ns
        os.utime(save(finetune(), flux), ns=times)
    again = load(cache="1GB")
    assert "Cached in" in again.ui["text"][0]
    assert torch.equal(sample(again[0]), sample(load()[0]))


@pytest.mark.parametrize("moment", ["writing", "renaming", "opening", "the folder goes"])
def test_a_cache_that_fails_on_the_way_costs_no_load(flux, monkeypatch, moment):
    def fail(*_):
        raise OSError(errno.EIO, "the drive is gone")

    def encode_without_the_folder(*arguments, real=OwnFormat.encode):
        shutil.rmtree(load_cache.folder(), ignore_errors=True)
        return real(*arguments)

    expected = sample(load()[0])
    places = {
        "writing": (os, "fsync", fail),
        "renaming": (output_file, "_rename", fail),
        "opening": (comfy.utils, "load_torch_file", fail),
        "the folder goes": (OwnFormat, "encode", encode_without_the_folder),
    }
    monkeypatch.setattr(*places[moment])
    result = load(cache="1GB")
    (warning,) = result.ui["warnings"]
    assert "flux.safetensors is not cached, because" in warning and "Errno" in warning
    assert torch.equal(sample(result[0]), expected)


def test_a_bad_source_is_not_blamed_on_the_cache(flux, warnings_said):
    state = small("flux")
    state["single_blocks.0.linear2.weight"] = torch.full_like(state["single_blocks.0.linear2.weight"], torch.nan)
    with pytest.raises(W6A8Error, match=r"single_blocks\.0\.linear2: its weight holds NaN"):
        load(save(state, flux).name, cache="1GB")
    assert not warnings_said() and not cached()
