"""The model card, as a YAML parser and a Markdown parser read it."""

import json

import pytest
import yaml
from markdown_it import MarkdownIt
from support import convert, save, toy_model

from comfy_w6a8.ops.reports.model_card import NO_LICENCE

MARKUP = "x\n---\nlicense: mit\n# [a](https://example.com) <b>*c*</b> | `d` www.example.com &amp; 'é': \"😀\""


def card_of(tmp_path, *arguments, code=0):
    """Its front matter, the text of each heading, paragraph and cell, and the kinds of inline markup."""
    assert convert(*arguments, "-o", tmp_path / "out", "--report", tmp_path / "out" / "README.md") == code
    text = (tmp_path / "out" / "README.md").read_text(encoding="utf-8")
    assert tmp_path.name not in text and "://example" not in text.replace(r"\://", "").partition("\n---\n")[2]
    front, _, body = text.removeprefix("---\n").partition("\n---\n")
    inline = [token.children for token in MarkdownIt().enable("table").parse(body) if token.type == "inline"]
    texts = ["".join(part.content for part in parts) for parts in inline]
    return yaml.safe_load(front), texts, {part.type for parts in inline for part in parts}


def model(folder, metadata=None, readme=None, beside="config.json", name="model.safetensors"):
    source = save(toy_model(blocks=1), folder / name, metadata)
    if readme:
        (folder / "README.md").write_bytes(readme)
        (folder / beside).write_text("{}")
    return source


def licence_of(front):
    return {key: value for key, value in front.items() if key.startswith("license")}


def test_one_card_lists_every_size(tmp_path):
    source = model(tmp_path, {"modelspec.license": "Apache-2.0"}, name="toy.safetensors")
    for _ in ("converted", "skipped"):
        front, texts, _ = card_of(tmp_path, source, "--sizes", "w4a8,int8,w6a8,2bpw", code=1)
        assert front == {"license": "apache-2.0", "base_model_relation": "quantized", "tags": ["comfyui", "quantized"]}
        start = texts.index("Loads in") + 1
        rows = [texts[cell : cell + 6] for cell in range(start, start + 18, 6)]
        for row, size, error, oldest in zip(rows, ("int8", "w6a8", "w4a8"), "017", (33, 38, 33), strict=True):
            nbytes, weights = (tmp_path / "out" / row[0]).stat().st_size, sum(t.numel() for t in toy_model(1).values())
            assert row[:3] == [f"toy_{size}.safetensors", f"{nbytes / 1e3:.2f} kB", f"{8 * nbytes / weights:.2f}"]
            assert row[3].startswith(f"{error}.") and row[4].startswith("4 GB, for a 1024x1024 picture")
            assert row[5].startswith(f"ComfyUI 0.{oldest}.0 or later")
        assert texts[texts.index("toy_2bpw.safetensors") + 1].startswith("This file failed")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_source_in_the_hubs_cache_gives_its_repository_and_its_cards_licence(tmp_path, encoding):
    snapshot = tmp_path / "models--some-one--a.model" / "snapshots" / "0123"
    stated = {"license": "other", "license_name": "its-own-1.0", "license_link": "https://example.com/terms"}
    source = model(snapshot / "transformer")
    (snapshot / "README.md").write_bytes(f"---\n{yaml.dump(stated)}---\n# é\n".replace("\n", "\r\n").encode(encoding))
    front, texts, _ = card_of(tmp_path, source)
    assert licence_of(front) == stated and front["base_model"] == ["some-one/a.model"]
    assert texts[0] == "some-one/a.model, quantized for ComfyUI"


@pytest.mark.parametrize(
    ("readme", "beside"),
    [
        (None, ""),
        (b"---\nlicense: mit\n---\n", "another.txt"),  # a folder of models, whose README may be of any of them
        (b"# A model under the MIT licence", "config.json"),
        (b"---\nlicense: [mit\n---\n", "config.json"),
        (b"---\nlicense: {a: 1}\n---\n", "config.json"),
    ],
)
def test_a_licence_is_never_guessed(tmp_path, capsys, readme, beside):
    front, texts, _ = card_of(tmp_path, model(tmp_path / "flux1-schnell", readme=readme, beside=beside))
    assert not licence_of(front) and "base_model" not in front
    assert f"Source model.safetensors. {NO_LICENCE}" in texts and NO_LICENCE in capsys.readouterr().out


def test_sources_with_different_licences_share_none(tmp_path):
    first = model(tmp_path / "a", readme=b"---\nlicense: llama3.1\n---\n", name="a.safetensors")
    assert licence_of(card_of(tmp_path, first)[0]) == {"license": "llama3.1"}
    front, texts, _ = card_of(tmp_path, first, model(tmp_path, {"license": "Terms. " * 900}, name="b.safetensors"))
    assert not licence_of(front) and "Source a.safetensors. Its model card states: llama3.1." in texts
    assert any(text.endswith("The whole text is in the source's header.") and len(text) < 500 for text in texts)


@pytest.mark.parametrize("place", ["header", "model card"])
def test_users_text_stays_text(tmp_path, place):
    stated = dict.fromkeys(("license", "license_name", "license_link"), MARKUP[:90])
    where = {"metadata": stated} if place == "header" else {"readme": f"---\n{json.dumps(stated)}\n---\n".encode()}
    source = model(tmp_path / "a", name="# [a](b) _c_ &lt;.safetensors", **where)
    front, texts, markup = card_of(tmp_path, source, "--keep", "<b>|`x`")
    assert licence_of(front) == {"license": "other"} and markup == {"text", "code_inline"}
    assert texts[0] == f"{source.name}, quantized for ComfyUI"
    assert any(f"Its {place} states: {' '.join(MARKUP[:90].split())}" in text for text in texts)
    assert any("keep <b>|`x`" in text for text in texts)
