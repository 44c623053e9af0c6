"""The load cache: it is on by default, keeps its limits, and no trouble with it gives a wrong model or none."""

import errno
import gc
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import needs_host, save, zero_some_weights

needs_host()

import comfy.memory_management
import comfy.model_management
import comfy.utils
import folder_paths
from host_support import load as load_onto_the_card
from host_support import ran_int8, sample, six_bit_layers, small

from comfy_w6a8.nodes.definitions.loaders import W6A8ModelLoader
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.convert import load_cache
from comfy_w6a8.ops.convert.load_cache import SETTING, LoadCache, NotCachedError
from comfy_w6a8.ops.files import integrity, output_file
from comfy_w6a8.ops.formats import OwnFormat

GB = 10**9
LEFT_FREE = {name: getattr(load_cache, name) for name in ("_LEFT_FREE", "_LEFT_SHARE")}


@pytest.fixture
def flux(folders):
    return save(small("flux"), folders / "diffusion_models" / "flux.safetensors")


def load(name="flux.safetensors", **inputs):
    return W6A8ModelLoader.execute(unet_name=name, **inputs)


def folder():
    return Path(folder_paths.get_folder_paths("diffusion_models")[0]).with_name("w6a8_cache")


def cached():
    return sorted(folder().glob("*"))


def is_read_from_it(result):
    return result.ui["text"][-1].startswith("Read from the cache")


def test_the_second_start_reads_the_cache_and_checks_nothing(flux, monkeypatch):
    plain = load(cache="off")
    assert not cached()
    first = load()
    monkeypatch.delattr(OwnFormat, "encode")
    monkeypatch.delattr(integrity, "_compare")
    second = load()

    where = f"the cache in {folder()}, which holds {cached()[0].stat().st_size / 1e6:.2f} MB of at most 100.00 GB."
    assert first.ui == {"text": [*plain.ui["text"], f"Written to {where}"]}
    assert second.ui == {"text": [*plain.ui["text"], f"Read from {where}"]}
    assert torch.equal(sample(second[0]), sample(plain[0])) and ran_int8(second[0])


def test_after_a_reboot_it_is_checked_as_a_power_cut_may_have_torn_it(flux, monkeypatch):
    load()
    states = integrity._states(cached())
    zero_some_weights(cached()[0])
    monkeypatch.setattr(integrity, "_states", lambda paths: states)  # such a loss leaves no trace in its times
    assert is_read_from_it(load())
    monkeypatch.setattr(integrity, "_this_boot", lambda: b"later")
    assert not is_read_from_it(load())


@pytest.mark.parametrize("change", ["options", "source", "same times", "cut", "zeroed", "another model's", "new code"])
def test_a_cached_file_that_is_not_right_is_made_again(flux, monkeypatch, change):
    load()
    assert is_read_from_it(load())
    (own,), times = cached(), (flux.stat().st_atime_ns, flux.stat().st_mtime_ns)
    finetune = {name: tensor * 1.5 for name, tensor in small("flux").items()}
    changes = {
        "options": lambda: None,
        "source": lambda: save(finetune, flux),
        "same times": lambda: os.utime(save(finetune, flux), ns=times),
        "cut": lambda: os.truncate(own, 100_000),
        "zeroed": lambda: zero_some_weights(own),
        "another model's": lambda: (load(save(finetune, flux.with_stem("tune")).name), cached()[1].replace(own)),
        "new code": lambda: monkeypatch.setattr(load_cache, "_quantizer_code", lambda: "another"),
    }
    changes[change]()

    settings = {"group_size": "32"} if change == "options" else {}
    again = load(**settings)
    assert again.ui["text"][-1].startswith("Written to")
    assert len(cached()) == (2 if change == "options" else 1)  # what can never be read again is gone
    assert torch.equal(sample(again[0]), sample(load(cache="off", **settings)[0]))


def test_it_keeps_its_limit_by_dropping_what_was_used_longest_ago(flux):
    for name in "abc":
        shutil.copy(flux, flux.with_stem(name))
    load("a.safetensors")
    limit = int(2.5 * cached()[0].stat().st_size)
    (own := folder() / "my own model.safetensors").write_bytes(bytes(limit))
    (folder() / f"killed.{'0' * 24}.safetensors.{'0' * 8}.partial").write_bytes(bytes(100))
    for name in "bac":
        time.sleep(0.02)
        load(f"{name}.safetensors", cache=f"{limit}B")
    assert [path.name.partition(".")[0] for path in cached()] == ["a", "c", own.stem]


@pytest.mark.parametrize(("total", "left"), [(100 * GB, 20 * GB), (2000 * GB, 200 * GB)])
def test_it_never_takes_the_last_of_a_drive_and_deletes_nothing_in_vain(flux, monkeypatch, total, left):
    load()
    size, real = cached()[0].stat().st_size, shutil.disk_usage(flux)
    for name, value in LEFT_FREE.items():
        monkeypatch.setattr(load_cache, name, value)

    def names_after_loading(name, room):
        def usage(path):
            return real._replace(total=total, free=left + int(room * size) - sum(p.stat().st_size for p in cached()))

        monkeypatch.setattr(shutil, "disk_usage", usage)
        result = load(shutil.copy(flux, flux.with_stem(name)).name)
        return [path.name.partition(".")[0] for path in cached()], result.ui.get("warnings")

    names, (warning,) = names_after_loading("a", 0.9)
    assert names == ["flux"] and "the last 10% and 20 GB of the drive" in warning and SETTING in warning
    assert names_after_loading("b", 1.5) == (["b"], None)
    assert names_after_loading("c", 2.5) == (["b", "c"], None)


def test_a_model_that_cannot_be_cached_still_loads_and_says_why(flux, monkeypatch):
    (warning,) = load(cache="1MB").ui["warnings"]
    assert "flux.safetensors is not cached" in warning and "Raise `cache`" in warning and not cached()
    folder().rmdir()
    folder().touch()
    assert SETTING in load().ui["warnings"][0]
    monkeypatch.setenv(SETTING, "yes")
    assert "'yes', which is neither a size nor a full path" in load().ui["warnings"][0]
    with pytest.raises(W6A8Error, match="the cache size 'yes' is not a size"):
        load(cache="yes")


@pytest.mark.parametrize("moment", ["writing", "renaming", "opening", "the folder goes"])
def test_a_cache_that_fails_on_the_way_costs_no_load(flux, monkeypatch, moment):
    def fail(*_):
        raise OSError(errno.EIO, "the drive is gone")

    def encode_without_the_folder(*arguments, real=OwnFormat.encode):
        shutil.rmtree(folder(), ignore_errors=True)
        return real(*arguments)

    expected = sample(load(cache="off")[0])
    places = {
        "writing": ("comfy_w6a8.ops.files.safetensors_io.checksum", fail),
        "renaming": (output_file, "_rename", fail),
        "opening": (comfy.utils, "load_torch_file", fail),
        "the folder goes": (OwnFormat, "encode", encode_without_the_folder),
    }
    monkeypatch.setattr(*places[moment])
    result = load()
    (warning,) = result.ui["warnings"]
    assert "flux.safetensors is not cached, because" in warning and "Errno" in warning
    assert torch.equal(sample(result[0]), expected)


def test_a_bad_source_is_not_blamed_on_the_cache(flux, warnings_said):
    state = small("flux")
    state["single_blocks.0.linear2.weight"] = torch.full_like(state["single_blocks.0.linear2.weight"], torch.nan)
    with pytest.raises(W6A8Error, match=r"single_blocks\.0\.linear2: its weight holds NaN"):
        load(save(state, flux).name)
    assert not warnings_said() and not cached()


@pytest.mark.parametrize(
    ("setting", "on_the_node", "place", "limit"),
    [
        ("", None, "usual", 100 * GB),
        (" OFF ", None, None, None),
        ("off", 5 * GB, "usual", 5 * GB),
        ("60GB", 0, None, None),
        ("60 gb", None, "usual", 60 * GB),
        ("{}", None, "my 2 folder", 100 * GB),
        ('1,5TB "{}"', None, "my 2 folder", 1500 * GB),
        ("60GB ~/w6a8", 5 * GB, "w6a8", 5 * GB),
    ],
)
def test_the_setting(tmp_path, monkeypatch, setting, on_the_node, place, limit):
    monkeypatch.delenv("COMFY_W6A8_CACHE", raising=False)
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv(SETTING, setting.format(tmp_path / "my 2 folder"))
    assert LoadCache.as_set(tmp_path / "usual", on_the_node) == (place and LoadCache(tmp_path / place, limit))


@given(st.text("0123456789.,GBgb /~\"'of\n雪", max_size=12))
def test_any_setting_is_read_or_explained(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(SETTING, text)
        try:
            found = LoadCache.as_set(Path("usual").absolute())
        except NotCachedError as reason:
            assert SETTING in str(reason)
        else:
            assert found is None or found.folder.is_absolute()


needs_dynamic_vram = pytest.mark.skipif(not comfy.memory_management.aimdo_enabled, reason="needs dynamic VRAM")


@needs_dynamic_vram
def test_even_at_the_first_start_its_weights_are_mapped(flux):
    storages = [layer.weight._qdata.untyped_storage() for layer in six_bit_layers(load()[0]).values()]
    assert storages and all(hasattr(storage, "_comfy_tensor_file_slice") for storage in storages)


@needs_dynamic_vram
@pytest.mark.parametrize("resident", [1, 0])
def test_without_it_a_layer_is_in_ram_once(flux, resident):
    def copies(model):
        load_onto_the_card(model, resident)
        picture = sample(model)
        pins = [pin for layer in six_bit_layers(model).values() for pin in vars(layer).get("_pins", {}).values()]
        return picture, sum("pin" in pin for pin in pins)

    expected, pinned_copies = copies(load()[0])
    registered = len(comfy.model_management.PINNED_MEMORY)
    picture, second_copies = copies(load(cache="off")[0])
    assert torch.equal(picture, expected) and pinned_copies and not second_copies

    comfy.model_management.unload_all_models()
    gc.collect()
    assert len(comfy.model_management.PINNED_MEMORY) <= registered
