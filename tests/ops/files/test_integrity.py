"""A damaged file is neither used nor given new checksums, and a sound one is read only once to know that."""

import os

import pytest
from safetensors.torch import load_file
from support import convert, header_of, save, toy_model, zero_some_weights

from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.files import integrity
from comfy_w6a8.ops.sources import base


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity.cache, "folder", lambda: tmp_path / "cache")
    return save(toy_model(), tmp_path / "toy.safetensors", {"config": '{"a": 1}'})


@pytest.fixture
def output(source):
    assert convert(source, "-o", source.with_name("out.safetensors")) == 0
    return source.with_name("out.safetensors")


def bytes_read(path, **how):
    sizes = []
    assert integrity.require_sound([path], sizes.append, **how)
    return sum(sizes)


def test_a_good_verdict_is_kept_until_the_file_changes(output):
    whole = sum(tensor.nbytes for tensor in load_file(output).values())
    assert [bytes_read(output), bytes_read(output), bytes_read(output, afresh=True)] == [whole, 0, whole]
    times = output.stat().st_atime_ns, output.stat().st_mtime_ns
    os.utime(zero_some_weights(output), ns=times)
    for _ in range(2):
        with pytest.raises(W6A8Error, match=r"out\.safetensors: it is damaged: the checksum is wrong for blocks\."):
            integrity.require_sound([output])


def test_verify_finds_what_a_drive_lost_and_withdraws_the_verdict(output, monkeypatch):
    state = base.file_state(output)
    monkeypatch.setattr(integrity, "file_state", lambda path: state)
    integrity.require_sound([output])
    integrity.require_sound([zero_some_weights(output)])
    assert convert("--verify", output) == 1
    with pytest.raises(W6A8Error, match="damaged"):
        integrity.require_sound([output])


def test_a_rerun_makes_a_damaged_result_again(source, output, capsys):
    sound = output.read_bytes()
    zero_some_weights(output)
    assert convert(source, "-o", output) == 0
    assert "made again, because it is damaged" in (said := capsys.readouterr().out) and "finished earlier" not in said
    assert output.read_bytes() == sound


@pytest.mark.parametrize("name", ["out.bin", "out.gguf", "out.SAFETENSORS", "out.safetensors.download", "out"])
def test_the_extension_does_not_matter(output, capsys, name):
    renamed = output.rename(output.with_name(name))
    assert convert("--verify", renamed) == 0 and "checksums match" in capsys.readouterr().out
    zero_some_weights(renamed)
    assert convert("--verify", renamed) == 1
    assert convert(renamed, "-o", output.with_name("again.safetensors")) == 1
    assert capsys.readouterr().err.count("it is damaged") == 2 and not output.with_name("again.safetensors").exists()


def test_shards_that_were_cut_from_a_result_are_checked_together(output, tmp_path, capsys):
    tensors = list(load_file(output).items())
    shards = [
        save(dict(tensors[i::2]), tmp_path / f"m-0000{i + 1}-of-00002.safetensors", header_of(output)) for i in (0, 1)
    ]
    assert convert(shards[0], "-o", tmp_path / "a.safetensors") == 0
    zero_some_weights(shards[1])
    assert convert(shards[0], "-o", tmp_path / "b.safetensors") == 1
    assert "it is damaged" in capsys.readouterr().err


def test_a_changed_config_is_refused(output, capsys):
    output.write_bytes(output.read_bytes().replace(b'a\\": 1}', b'a\\": 3}'))
    assert convert(output, "-o", output.with_name("again.safetensors")) == 1
    assert "the record or the config in its header has changed" in capsys.readouterr().err


def test_a_check_can_be_cancelled_and_then_counts_for_nothing(output):
    def cancel(nbytes):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        integrity.require_sound([output], cancel)
    assert bytes_read(output)
