"""What a file says about itself is true, can be checked, and is the same every time."""

import hashlib
import json
import os
import re
import zlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import convert, header_of, save, toy_model

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.calibration import stats_file
from comfy_w6a8.ops.convert.verify import verify
from comfy_w6a8.ops.files import record, safetensors_io
from testbed import ROOT

WEIGHT = "blocks.1.up.weight"


def record_of(path):
    return json.loads(header_of(path)["comfy_w6a8"])


@pytest.fixture
def source(tmp_path):
    return save(toy_model(), tmp_path / "toy.safetensors", {"config": "{}"})


@pytest.fixture
def output(source):
    assert convert(source, "-o", source.with_name("out.safetensors"), "--device", "cpu") == 0
    return source.with_name("out.safetensors")


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    source = save(toy_model(blocks=1, width=64), tmp_path_factory.mktemp("whole") / "a.safetensors", {"config": "{}"})
    assert convert(source, "-o", source.with_name("b.safetensors")) == 0
    return source.with_name("b.safetensors")


def test_the_header_says_how_the_file_was_made(source, output):
    made = record_of(output)
    assert (made["source"], made["source_precision"]) == ("toy.safetensors", "bfloat16")
    assert made["source_sha256"] == [hashlib.sha256(source.read_bytes()).hexdigest()]
    assert (made["options"]["group_size"], made["calibration"], made["oldest_comfyui"]) == (16, [], "0.38.0")
    assert f'\nversion = "{made["pack"]}"' in (ROOT / "pyproject.toml").read_text()
    assert made["weight_errors"] == pytest.approx(verify(output, source).errors, rel=0.01)
    tensors = load_file(output)
    assert made["crc32"] == {name: f"{zlib.crc32(t.view(torch.uint8).numpy()):08x}" for name, t in tensors.items()}


def test_calibration_is_recorded_by_content_and_never_by_path(tmp_path, source, capsys):
    inputs, statistics = torch.randn(300, 256), tmp_path / "my secret prompts.safetensors"
    sums, rows = {"blocks.0.up": (inputs.T @ inputs)[None]}, {"blocks.0.up": 300}
    stats_file.add_run(statistics, {"blocks.0.up": (512, 256)}, {}, sums, rows)
    arguments = (source, "-o", output := tmp_path / "out.safetensors", "--calibration")
    assert convert(*arguments, statistics) == 0
    made = record_of(output)
    assert made["calibration"] == [{"method": "GPTQ", "runs": 1, "rows": 300}]
    assert list(made["output_errors"]) == ["blocks.0.up"] and len(made["weight_errors"]) == 3
    assert not re.search(f"secret|{tmp_path.name}", str(header_of(output)))
    moved = statistics.rename(tmp_path / "moved.safetensors")
    assert convert(*arguments, moved) == 0
    assert "skipped" in capsys.readouterr().out
    stats_file.add_run(moved, {"blocks.0.up": (512, 256)}, {}, sums, rows)
    assert convert(*arguments, moved) == 1


def test_only_listed_header_entries_are_kept_and_the_rest_are_named(tmp_path, capsys):
    false = ["modelspec.hash_sha256", "sshs_model_hash", "precision"]
    private = [
        "prompt", "workflow", "ss_sd_model_name", "ss_training_comment", "ss_bucket_info", "ss_output_name",
        "training_info", "ot_config", "sd_merge_recipe", "modelspec.description", "modelspec.thumbnail", "captions",
        "wandb_api_key", "a key that nobody has thought of",
    ]  # fmt: skip
    listed = ["config", "format", "license", "Licence", "author", "modelspec.author", "modelspec.license"]
    listed += ["title", "modelspec.title", "modelspec.trigger_phrase", "trigger_words", "tae_latent_channels"]
    metadata = dict.fromkeys(false + private, "C:/Users/me") | dict.fromkeys(listed, "{}")
    assert convert(save(toy_model(), tmp_path / "a.safetensors", metadata), "-o", tmp_path / "b.safetensors") == 0
    assert header_of(tmp_path / "b.safetensors").keys() == {*listed, "comfy_w6a8"}
    assert b"Users" not in (tmp_path / "b.safetensors").read_bytes()
    assert f"left out: {', '.join(sorted(false + private))}." in capsys.readouterr().out


def test_the_same_bytes_give_the_same_file_and_only_other_bytes_a_new_run(tmp_path, source, output, capsys):
    (copy := tmp_path / "elsewhere" / source.name).parent.mkdir()
    copy.write_bytes(source.read_bytes())
    os.utime(copy, (0, 0))
    assert convert(copy, "-o", tmp_path / "again.safetensors", "--device", "cpu") == 0
    assert (tmp_path / "again.safetensors").read_bytes() == output.read_bytes()
    assert convert(copy, "-o", output) == 0 and "skipped" in capsys.readouterr().out
    copy.write_bytes(source.read_bytes()[:-2] + b"\0\0")
    os.utime(copy, (0, 0))
    assert convert(copy, "-o", output) == 1


@given(st.data())
def test_one_flipped_bit_is_found_and_its_tensor_named(whole, data):
    name, (spec, offset) = data.draw(st.sampled_from(list(safetensors_io.read_header(whole).tensors.items())))
    content = bytearray(whole.read_bytes())
    content[offset + data.draw(st.integers(0, spec.nbytes - 1))] ^= 1 << data.draw(st.integers(0, 7))
    (damaged := whole.with_name("damaged.safetensors")).write_bytes(content)
    with pytest.raises(W6A8Error, match=rf"checksum is wrong for {re.escape(name)}\. "):
        verify(damaged)


@given(st.data())
def test_a_flipped_bit_in_the_record_never_passes_as_checked(whole, data):
    content = bytearray(whole.read_bytes())
    place = data.draw(st.integers(content.index(b'"config"'), content.index(b"record_crc32") + 26))
    content[place] ^= 1 << data.draw(st.integers(0, 7))
    (damaged := whole.with_name("damaged.safetensors")).write_bytes(content)
    try:
        assert "no checksums" in str(verify(damaged))
    except W6A8Error as error:
        assert "damaged.safetensors" in str(error)


@given(st.sampled_from(list(vars(record.Record()))), st.sampled_from([None, 1, "a", [1], {"a": []}, {"a": -1.0}]))
def test_a_record_that_a_stranger_forged_is_well_formed_or_refused(name, value):
    forged = record.header({}, record.Record(**{"options": {"a": 1}, name: value}))
    try:
        made = record.read(forged)
    except W6A8Error:
        assert value != getattr(record.Record(), name)
    else:
        assert type(getattr(made, name)) is type(getattr(record.Record(), name))
        assert isinstance(value, str | int)


def test_zeroed_codes_fail_and_are_not_converted_into_a_sound_file(output, capsys):
    content, (_, offset) = bytearray(output.read_bytes()), safetensors_io.read_header(output).tensors[WEIGHT]
    content[offset : offset + 65536] = bytes(65536)
    output.write_bytes(content)
    assert convert("--verify", output) == 1
    assert convert(output, "-o", output.with_name("again.safetensors")) == 1
    assert capsys.readouterr().err.count(f"checksum is wrong for {WEIGHT}.") == 2


@pytest.mark.parametrize(("change", "said"), [("lost", f"lacks {WEIGHT}"), ("longer", "3 bytes after")])
def test_a_file_with_more_or_less_than_was_written(output, capsys, change, said):
    state = {name: tensor.clone() for name, tensor in load_file(output).items() if name != WEIGHT}
    if change == "lost":
        save(state, output, header_of(output))
    else:
        output.write_bytes(output.read_bytes() + b"end")
    assert convert("--verify", output) == 1
    assert said in capsys.readouterr().err


def test_without_checksums_it_says_what_was_not_checked(output, capsys):
    assert convert("--verify", save(load_file(output), output.with_name("bare.safetensors"))) == 0
    assert "its values could not be checked" in capsys.readouterr().out


@pytest.mark.parametrize("scale", [1e-31, 1e-20, 1e25])
@pytest.mark.parametrize(("name", "usual"), [("w6a8", 0.0196), ("int8", 0.0075), ("w4a8", 0.071)])
def test_the_error_of_tiny_and_huge_weights_is_the_true_one(tmp_path, scale, name, usual):
    source = save({key: t * scale for key, t in toy_model(blocks=1).items()}, tmp_path / "a.safetensors")
    output = tmp_path / "b.safetensors"
    assert convert(source, "-o", output, "--format", name) == 0
    reported = record_of(output)["weight_errors"]
    assert list(reported.values()) == pytest.approx([usual] * 2, rel=0.1)
    assert verify(output, source).errors == pytest.approx(reported, rel=0.04)
