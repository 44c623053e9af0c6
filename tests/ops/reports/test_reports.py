import hashlib
import json
import re
from html.parser import HTMLParser

import pytest
import torch
from support import convert, save, toy_model

from comfy_w6a8.ops.reports import format_comparison

GB = 10**9


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_keeps_failures_and_shows_names_as_text(tmp_path):
    name = 'blocks.0.<img src="x">é'
    good = save(toy_model() | {f"{name}.weight": torch.randn(256, 256)}, tmp_path / "a&b.safetensors")
    (broken := tmp_path / "broken.safetensors").write_bytes(b"no")
    arguments = ("-o", tmp_path / "out", "--rank", "--report", tmp_path / "report.html")
    assert convert(good, broken, *arguments) == 1
    page = Page(tmp_path / "report.html")
    assert name in page.text and "a&b.safetensors" in page.text
    assert f"Failed: {broken}" in page.text
    assert page.tags.count("svg") == 3 and page.tags.count("circle") == len(format_comparison.OWN) + len(
        format_comparison.RIVALS
    )
    assert not {"img", "script", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert convert(good, *arguments, "--force", "--budget", "1GB") == 0
    assert "every layer is at its best" in Page(tmp_path / "report.html").text


def test_a_failed_check_stays_in_the_report(tmp_path):
    source = save(toy_model(blocks=1), tmp_path / "a.safetensors")
    for report in ("r.json", "r.html"):  # two layers cannot fill this budget
        assert convert(source, "--dry-run", "--budget", "560kB", "--report", tmp_path / report) == 0
    (check,) = json.loads((tmp_path / "r.json").read_text())["files"][0]["checks"]
    assert (check["name"], check["passed"]) == ("budget", False)
    assert f"Failed, budget: {check['detail']}" in Page(tmp_path / "r.html").text


def test_ranking_on_gaussian_weights(tmp_path, capsys):
    source = save(toy_model(width=512), tmp_path / "a.safetensors")
    assert convert(source, "--dry-run", "--rank", "--report", tmp_path / "r.json") == 0
    (file,) = json.loads((tmp_path / "r.json").read_text())["files"]
    rows = {row["format"]: row for row in file["ranking"]}
    known = {"INT8 convrot": 0.0078, "W6A8 group 16": 0.0196, "FP8": 0.0265, "NVFP4": 0.095, "MXFP4": 0.115}
    assert [name for name in rows if name in known] == list(known)
    assert {name: rows[name]["error"] for name in known} == pytest.approx(known, rel=0.04)
    assert rows["MXFP8"]["error"] == pytest.approx(known["FP8"], rel=0.04)
    assert rows["W6A8 group 16"]["bytes"] == file["bytes"]
    assert "MXFP8" in capsys.readouterr().out


def test_a_model_card_has_the_facts_and_no_path(tmp_path):
    source = save(toy_model(), tmp_path / "private" / "[a](b) <img>_.safetensors")
    arguments = ("-o", tmp_path / "out.safetensors", "--keep", "0.up|<b>", "--report", tmp_path / "README.md")
    for _ in ("converted", "skipped"):
        assert convert(source, *arguments, "--effort", "fast") == 0
        card = (tmp_path / "README.md").read_text(encoding="utf-8")
        assert "# out.safetensors\n" in card and r"\[a\](b) &lt;img&gt;\_.safetensors (bfloat16" in card
        assert hashlib.sha256(source.read_bytes()).hexdigest() in card and "ComfyUI 0.38.0 or later" in card
        assert re.search(r"\| W6A8 group 16 \| 3 \| [\d.]+ kB \| 1\.9\d% \|", card) and r"0.up\|&lt;b&gt;" in card
        assert "private" not in card and tmp_path.name not in card and "<" not in card
    assert convert("--verify", tmp_path / "out.safetensors", "--report", tmp_path / "README.md") == 0
    assert "checksums match" in (tmp_path / "README.md").read_text(encoding="utf-8")


def test_a_dry_run_accounts_for_every_byte(tmp_path, capsys):
    state = toy_model() | {"stem.weight": torch.ones(64, 64, 3, 3), "position": torch.ones(1, 99, 256)}
    source, report = save(state, tmp_path / "model.safetensors"), tmp_path / "report.json"
    assert convert(source, "--dry-run", "--report", report) == 0
    lines = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert "147.46 kB" in lines["stem.weight"] and "convolution" in lines["stem.weight"] and "position" in lines
    assert "3.07 kB" in lines["all"]  # two biases and two norms
    (file,) = json.loads(report.read_text())["files"]
    assert file["bytes"] - sum(row["bytes"] for row in file["layers"] + file["other_tensors"]) == 3072
