"""What the converter is told to write destroys nothing, lands where it was meant to, and prints as text."""

import json

import pytest
import torch
from support import convert, save, toy_model

from comfy_w6a8.ops.files import safetensors_io
from comfy_w6a8.ops.formats import OwnFormat


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(toy_model(), tmp_path / "toy.safetensors")


@pytest.fixture
def no_work(monkeypatch):
    monkeypatch.setattr(OwnFormat, "encode", lambda *_: pytest.fail("a layer was quantized"))


@pytest.mark.parametrize(
    ("name", "text"), [("README.md", "# Mine"), ("notes.json", '{"version": 1}'), ("index.html", "<!doctype html>")]
)
def test_a_report_replaces_another_file_only_with_force(source, capsys, name, text):
    (report := source.with_name(name)).write_text(text)
    assert convert(source, "-o", "out", "--report", name) == 2
    assert "--force" in capsys.readouterr().err and report.read_text() == text and not source.with_name("out").exists()
    assert convert(source, "-o", "out", "--report", name, "--force") == 0
    assert "toy" in report.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors.index.json"])
def test_not_even_force_puts_a_report_over_a_part_of_a_model(source, no_work, name):
    (part := source.with_name(name)).write_text('{"hidden_size": 256}')
    assert convert(source, "-o", "out", "--report", name, "--force") == 2
    assert json.loads(part.read_text()) == {"hidden_size": 256}


@pytest.mark.parametrize("name", ["r.json", "r.html", "r.md"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_an_earlier_report_is_replaced(source, name, newline):
    assert convert(source, "--dry-run", "--report", name) == 0
    (report := source.with_name(name)).write_bytes(report.read_bytes().replace(b"\n", newline))
    assert "planned" in (text := report.read_text(encoding="utf-8")) or "a plan" in text
    assert convert(source, "-o", "out", "--report", name) == 0
    assert "planned" not in (text := report.read_text(encoding="utf-8")) and "a plan" not in text


def test_a_model_card_that_its_owner_has_edited_stays(source):
    assert convert(source, "--dry-run", "--report", "README.md") == 0
    card = source.with_name("README.md")
    card.write_text(edited := card.read_text().replace("## Use", "Trained on my cat.\n\n## Use"))
    assert convert(source, "--dry-run", "--report", "README.md") == 2
    assert card.read_text() == edited


def test_a_file_that_takes_the_reports_name_meanwhile_stays(source, monkeypatch):
    def encode(*arguments, real=OwnFormat.encode):
        source.with_name("r.md").write_text("mine")
        return real(*arguments)

    monkeypatch.setattr(OwnFormat, "encode", encode)
    assert convert(source, "-o", "out", "--report", "r.md") == 2
    assert source.with_name("r.md").read_text() == "mine" and len(list(source.parent.glob("r.*.md"))) == 1


def test_a_tilde_is_the_home_folder(source, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home := source.with_name("home")))
    assert convert(source, "-o", "~/x", "--report", "~/r.json") == 0
    assert convert("--verify", "~/x", "--report=~/v.json") == 0
    assert all((home / name).is_file() for name in ("x/toy_w6a8.safetensors", "r.json", "v.json"))
    assert not source.with_name("~").exists()


@pytest.mark.parametrize("name", ["q.gguf", "q.GGUF", "q.ckpt", "q.pt", "q.safetensor", "q.json"])
def test_an_output_of_another_kind_is_refused(source, capsys, name):
    assert convert(source, "-o", name) == 2
    assert "only safetensors" in capsys.readouterr().err and not source.with_name(name).exists()


def test_a_folder_may_have_a_dot_in_its_name(source):
    assert convert(source, "-o", "flux.1-dev") == 0
    assert (source.with_name("flux.1-dev") / "toy_w6a8.safetensors").is_file()


@pytest.mark.parametrize("flags", [("-o", "out"), ("--dry-run",)])
def test_a_result_past_the_limit_on_tensors_is_refused_first(source, no_work, monkeypatch, capsys, flags):
    monkeypatch.setattr(safetensors_io, "MAX_TENSORS", len(toy_model()) + 3 * 4 - 1)  # 4 layers get 3 more each
    assert convert(source, *flags) == 1
    assert "could not be read again: it has 22 tensors" in capsys.readouterr().err
    assert not source.with_name("out").exists()


def test_names_reach_the_terminal_as_text(tmp_path, capsys, caplog):
    name = "a\x1b[2J\x07\x9b"
    state = toy_model(prefix=f"{name}.") | {f"model_ema.{name}.weight": torch.full((4,), torch.nan)}
    try:
        source = save(state, tmp_path / name / f"{name}.safetensors", {name: ""})
    except OSError:
        pytest.skip("this file system allows no control characters in names")
    (source.parent / f"{name}bad.safetensors").write_bytes(b"nothing")
    output = tmp_path / f"{name}out"
    runs = [("--dry-run", "--rank", "--vram", "8GB"), ("-o", output), ("-o", output), ("--verify", output)]
    assert [convert(source.parent, *flags) for flags in runs] == [1] * 4
    assert convert(source, "-o", source / name) == 1
    with pytest.raises(SystemExit):
        convert(source, f"--{name}")
    printed = "".join(capsys.readouterr()) + caplog.text
    assert printed.count(r"a\x1b[2J\x07\x9b") > 10 and not set(printed) & set("\x1b\x07\x9b")
