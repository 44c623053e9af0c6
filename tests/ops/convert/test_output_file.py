"""A result takes its name only when it is whole, never another file's, and is never thrown away."""

import errno
import io
import os
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import convert, save, toy_model

from comfy_w6a8.ops.files import output_file, safetensors_io
from comfy_w6a8.ops.formats import OwnFormat


@pytest.fixture
def source(tmp_path):
    return save(toy_model(), tmp_path / "toy.safetensors")


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out" / "result.safetensors"


@pytest.fixture
def meanwhile(monkeypatch):
    """Has something happen once, half way through a conversion."""

    def arrange(event):
        encode, events = OwnFormat.encode, [event]

        def encode_and_act(chosen, weight, task):
            if task.layer == "blocks.1.down" and events:
                events.pop()()
            return encode(chosen, weight, task)

        monkeypatch.setattr(OwnFormat, "encode", encode_and_act)

    return arrange


@pytest.mark.parametrize("change", ["replaced", "rewritten", "deleted"])
def test_a_source_that_changes_is_an_error(source, output, meanwhile, capsys, change):
    other, times = save(toy_model(), source.with_name("other.safetensors")), source.stat()

    def rewrite():
        source.write_bytes(other.read_bytes())
        os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns + (os.name == "nt") * 10**9))

    meanwhile({"replaced": lambda: other.replace(source), "rewritten": rewrite, "deleted": source.unlink}[change])
    assert convert(source, "-o", output) == 1
    assert "toy.safetensors: it was changed or replaced" in capsys.readouterr().err
    assert not list(output.parent.iterdir())


@pytest.mark.parametrize("links", [True, False], ids=["links", "exFAT"])
def test_a_name_that_gets_taken_is_not_overwritten(source, output, meanwhile, monkeypatch, capsys, links):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "no links here")

    if not links:
        monkeypatch.setattr(os, "link", refuse)
    meanwhile(lambda: output.write_bytes(b"theirs"))
    assert convert(source, "-o", output) == 1
    (kept,) = set(output.parent.iterdir()) - {output}
    assert output.read_bytes() == b"theirs" and f"kept as {kept}" in capsys.readouterr().err
    assert convert(source, "--verify", kept) == 0


def test_two_converters_with_one_output_both_keep_their_work(source, output, meanwhile):
    codes = []

    def second():
        while not list(output.parent.glob("*.partial")):
            threading.Event().wait(0.01)
        codes.append(convert(source, "-o", output, "--group-size", 64))

    meanwhile(second)
    assert (convert(source, "-o", output), codes) == (1, [0])
    groups = {path == output: load_file(path)["blocks.0.up.weight_s_rel"].shape[1] for path in output.parent.iterdir()}
    assert groups == {True: 4, False: 16}


@pytest.mark.parametrize("refusals", [2, 99])
def test_a_rename_is_tried_again_and_then_the_file_is_kept(source, output, monkeypatch, capsys, refusals):
    attempts = []

    def held_open(rename):
        def attempt(old, new):
            attempts.append(new)
            if len(attempts) <= refusals:
                raise PermissionError(errno.EACCES, "used by another process")
            return rename(old, new)

        return attempt

    with monkeypatch.context() as scanner:
        scanner.setattr(output_file, "RETRY_SECONDS", (0, 0, 0))
        scanner.setattr(os, "replace", held_open(os.replace))
        scanner.setattr(output_file, "_rename_new", held_open(output_file._rename_new))
        assert convert(source, "-o", output, "--force") == (refusals > 3)
    (result,) = output.parent.iterdir()
    assert result == output if refusals < 3 else f"kept as {result}" in capsys.readouterr().err
    assert convert(source, "-o", output, "--force", "--group-size", 64) == 0
    assert result.exists() and convert("--verify", result) == 0


def test_a_file_is_written_front_to_back_with_every_tensor_aligned(tmp_path, output, monkeypatch):
    odd = {"a.odd": torch.ones(3, dtype=torch.uint8), "b.odd": torch.ones(3).half(), "c.odd": torch.ones(3).double()}
    source, places, stock_open = save(odd | toy_model(), tmp_path / "a.safetensors"), [], Path.open

    class Watched(io.FileIO):
        def write(self, data):
            places.append((self.tell(), os.fstat(self.fileno()).st_size))
            return super().write(data)

    def watched_open(path, mode="r", *rest, **named):
        return (
            Watched(path, mode)
            if path.suffix == ".partial" and "r" not in mode
            else stock_open(path, mode, *rest, **named)
        )

    monkeypatch.setattr(Path, "open", watched_open)
    assert convert(source, "-o", output) == 0
    assert len(places) > 20 and all(place == size for place, size in places[:-1]) and places[-1][0] == 0
    for spec, offset in safetensors_io.read_header(output).tensors.values():
        assert offset % (spec.dtype.itemsize if spec.nbytes % 64 else 64) == 0
