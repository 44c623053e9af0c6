"""GGUF, shards and pickles, under the names and paths that users give them."""

import base64
import io
import json
import sys
import types
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from source_support import (
    UP,
    assert_matches,
    checkpoint,
    converted,
    finish_gguf,
    fixture_layer,
    sharded,
    two_layers,
    write_gguf,
)
from support import convert, header_of, save, toy_model

from comfy_w6a8.ops.sources import open_source
from comfy_w6a8.ops.sources.find import find


@pytest.fixture
def gguf():
    return pytest.importorskip("gguf")


def assert_same(result, wanted):
    assert result.keys() == wanted.keys()
    assert all(torch.equal(result[name].view(torch.uint8), t.view(torch.uint8)) for name, t in wanted.items())


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1", "Q4_0", "BF16", "F16"])
def test_a_gguf_diffusion_model(tmp_path, capsys, kind):
    state = toy_model() | {"conv.weight": torch.randn(64, 4, 3, 3), "x_pad_token": torch.randn(256)}
    path = tmp_path / "a.gguf"
    wanted = write_gguf(path, state, kind=kind, fields=lambda writer: writer.add_string("config", '{"a": 1}'))
    assert_matches(converted(path, tmp_path), wanted | {"x_pad_token": wanted["x_pad_token"][None]})
    assert header_of(tmp_path / "result.safetensors")["config"] == '{"a": 1}'
    assert ("larger" in capsys.readouterr().out) == (kind == "Q4_0")


@pytest.mark.parametrize(("kind", "halves"), [("Q4_K", slice(0, 4)), ("Q5_K", slice(0, 4)), ("Q6_K", slice(208, 210))])
def test_gguf_k_quants(tmp_path, gguf, kind, halves):
    """The Python library has no writer for these, so the blocks are random bits under sane scales."""
    kind, writer, wanted = gguf.GGMLQuantizationType[kind], gguf.GGUFWriter(tmp_path / "a.gguf", "wan"), {}
    for name in (f"{UP}.weight", "blocks.0.down.weight"):
        blocks = torch.randint(256, (128, gguf.GGML_QUANT_SIZES[kind][1])).byte().numpy()
        blocks[:, halves] = np.full((128, (halves.stop - halves.start) // 2), 1e-3, np.float16).view(np.uint8)
        writer.add_tensor(name, blocks.reshape(64, -1), raw_dtype=kind)
        wanted[name] = torch.tensor(gguf.quants.dequantize(blocks.reshape(64, -1), kind))
    finish_gguf(writer)
    assert_matches(converted(tmp_path / "a.gguf", tmp_path), wanted)


@pytest.mark.parametrize(("context", "shape"), [(2048, (64, 64)), (768, (64, 64, 1, 1))], ids=["SDXL", "SD1"])
def test_projections_as_stable_diffusion_cpp_stores_them(tmp_path, context, shape):
    block, vae = "input_blocks.4.1", "first_stage_model.decoder.mid.attn_1.proj_out.weight"
    projections = [f"{block}.proj_in.weight", f"{block}.proj_out.weight"]
    state = {name: torch.randn(64, 64, 1, 1) for name in (*projections, vae)}
    state[f"{block}.transformer_blocks.0.attn2.to_k.weight"] = torch.randn(64, context)
    wanted = write_gguf(tmp_path / "a.gguf", state, "sdxl", "F16")
    tensors = open_source(tmp_path / "a.gguf").tensors
    assert all(torch.equal(tensors[name].read().float(), wanted[name].view(shape)) for name in projections)
    assert tensors[vae].spec.shape == (64, 64, 1, 1)


def test_a_packed_source_is_reported_at_the_size_that_it_has(tmp_path):
    write_gguf(path := tmp_path / "a.gguf", toy_model())
    assert convert(path, "--dry-run", "--report", tmp_path / "r.json") == 0
    (file,) = json.loads((tmp_path / "r.json").read_text())["files"]
    assert file["bytes_before"] == pytest.approx(path.stat().st_size, abs=2000)
    assert file["record"]["source_precision"] == "GGUF Q8_0"


def test_offline_a_model_comes_from_the_hubs_cache(tmp_path, state, clean, monkeypatch, capsys):
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--owner--toy"
    sharded(repository / "snapshots" / ("a" * 40), state)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    assert convert("owner/toy", "owner/other", "-o", tmp_path / "out") == 1
    assert_same(load_file(tmp_path / "out" / "toy_w6a8.safetensors"), clean)
    assert "owner/other: there is no such file or folder, and it is not in" in capsys.readouterr().err


def gguf_encoder(gguf, path, architecture, state, fields):
    """Names the tensors with llama.cpp's own table. Returns them as read back, under their first names."""
    table = gguf.get_tensor_name_map(next(k for k, v in gguf.MODEL_ARCH_NAMES.items() if v == architecture), 2)
    names = {name: table.get_name(name, try_suffixes=(".weight", ".bias")) for name in state}
    read = write_gguf(path, {names[name]: tensor for name, tensor in state.items()}, architecture, fields=fields)
    return {name: read[names[name]] for name in state}


def trained_tokenizer(**options):
    sentencepiece = pytest.importorskip("sentencepiece")
    schema = pytest.importorskip("sentencepiece.sentencepiece_model_pb2")
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(json.__doc__.splitlines()), model_writer=model, vocab_size=420, byte_fallback=True,
        pad_id=0, eos_id=1, bos_id=2, unk_id=3, minloglevel=2, user_defined_symbols=["<start_of_turn>", "\u2581\u2581"],
        **options,
    )  # fmt: skip
    proto = schema.ModelProto.FromString(model.getvalue())

    def fields(writer):
        writer.add_tokenizer_model("llama" if options else "t5")
        # As llama.cpp's converter: special tokens become control tokens, and others get plain spaces.
        added = {"<start_of_turn>": ("<start_of_turn>", 3), "\u2581\u2581": ("  ", 4)}
        tokens, kinds = zip(*(added.get(piece.piece, (piece.piece, piece.type)) for piece in proto.pieces), strict=True)
        writer.add_token_list(tokens)
        writer.add_token_scores([piece.score for piece in proto.pieces])
        writer.add_token_types(kinds)
        writer.add_add_space_prefix(proto.normalizer_spec.add_dummy_prefix)
        writer.add_eos_token_id(tokens.index("<start_of_turn>"))  # a chat model ends on a token of its own
        writer.add_bos_token_id(2)
        if not options:
            writer.add_remove_extra_whitespaces(True)
            writer.add_precompiled_charsmap(proto.normalizer_spec.precompiled_charsmap)

    def tokens(data):
        tokenizer = sentencepiece.SentencePieceProcessor(model_proto=data, add_bos=True, add_eos=True)
        return tokenizer.encode("<start_of_turn>Decoding  a \ufb01ne JSON object, 雪の狐")

    return fields, lambda tensor: tokens(tensor.numpy().tobytes()) == tokens(model.getvalue())


def random_state(name, **config):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    with torch.device("meta"):
        state = kind(kind.config_class(vocab_size=420, **config)).state_dict()
    return {key: torch.randn(tensor.shape) for key, tensor in state.items() if key != "encoder.embed_tokens.weight"}


@pytest.mark.slow
def test_a_gguf_umt5_gets_its_names_and_tokenizer_back(tmp_path, gguf):
    fields, tokenizes_alike = trained_tokenizer()
    state = random_state("UMT5EncoderModel", d_model=128, d_ff=256, num_layers=2, num_heads=2)
    wanted = gguf_encoder(gguf, tmp_path / "a.gguf", "t5encoder", state, fields)
    result = converted(tmp_path / "a.gguf", tmp_path)
    assert tokenizes_alike(result.pop("spiece_model"))
    assert result["encoder.final_layer_norm.weight"].dtype == torch.bfloat16  # ComfyUI builds all of it in this type
    assert_matches(result, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Llama", "Qwen2", "Qwen3", "Gemma2", "Gemma3"])
def test_a_gguf_language_model(tmp_path, gguf, name):
    from transformers.modeling_gguf_pytorch_utils import LlamaTensorProcessor

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "head_dim": 64}
    state = random_state(f"{name}ForCausalLM", num_attention_heads=4, num_key_value_heads=2, **sizes)
    gemma = name.startswith("Gemma")
    if gemma:
        del state["lm_head.weight"]  # tied to the embedding
    vocabulary, tokenizes_alike = trained_tokenizer(
        model_type="bpe", normalization_rule_name="identity", add_dummy_prefix=False, remove_extra_whitespaces=False
    )

    def fields(writer):
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        vocabulary(writer)

    wanted = gguf_encoder(gguf, tmp_path / "a.gguf", name.lower(), state, fields)
    for key, tensor in wanted.items():
        if gemma and key.endswith("norm.weight"):
            tensor -= 1
        if name == "Llama" and key.endswith(("q_proj.weight", "k_proj.weight")):
            heads = len(tensor) // 64
            wanted[key] = torch.tensor(LlamaTensorProcessor()._reverse_permute_weights(tensor.numpy(), heads, heads))
    if not gemma:
        wanted["model.lm_head.weight"] = wanted.pop("lm_head.weight")  # the name under which ComfyUI finds its scale
    result = converted(tmp_path / "a.gguf", tmp_path)
    assert not gemma or tokenizes_alike(result.pop("spiece_model"))
    assert_matches(result, wanted)


def test_a_gguf_mistral_gets_its_tokenizer_back(tmp_path, gguf):
    def fields(writer):
        writer.add_token_list(["<unk>", "<s>", "Ā", "Ġfox", "Ã©Ń"])
        writer.add_token_types([3, 3, 1, 1, 1])

    state = {"token_embd.weight": torch.zeros(131_072, 1), "blk.0.ffn_norm.weight": torch.ones(1)}
    write_gguf(tmp_path / "a.gguf", state, "llama", "F16", fields)
    tekken = json.loads(open_source(tmp_path / "a.gguf").tensors["tekken_model"].read().numpy().tobytes())
    assert [base64.b64decode(token["token_bytes"]) for token in tekken["vocab"]] == [b"\0", b" fox", b"\xc3\xa9\xad"]
    assert tekken["special_tokens"][1] == {"rank": 1, "token_str": "<s>"}


@pytest.fixture
def state():
    return toy_model()


@pytest.fixture
def clean(tmp_path, state):
    """The result for a plain file."""
    return converted(save(state, tmp_path / "clean" / "a.safetensors"), tmp_path / "clean")


@pytest.mark.parametrize("given", ["", "model.safetensors.index.json", "model-00002-of-00003.safetensors"])
def test_a_sharded_model_by_folder_index_or_shard(tmp_path, state, clean, given):
    assert convert(sharded(tmp_path / "t5 xxl", state, 3) / given, "-o", tmp_path / "out") == 0
    assert_same(load_file(tmp_path / "out" / "t5 xxl_w6a8.safetensors"), clean)


def test_every_shard_on_the_command_line_and_no_index(tmp_path, state, clean):
    files = sharded(tmp_path / "m", state, index=False).iterdir()
    assert convert(*files, "-o", tmp_path / "a.safetensors") == 0
    assert_same(load_file(tmp_path / "a.safetensors"), clean)


def test_a_changed_shard_is_not_skipped(tmp_path, state):
    assert convert(sharded(tmp_path / "m", state), "-o", tmp_path / "out") == 0
    save(load_file(shard := tmp_path / "m" / "model-00002-of-00002.safetensors"), shard, {"new": "yes"})
    assert convert(tmp_path / "m", "-o", tmp_path / "out") == 1


def test_a_pipeline_folder_gives_each_model_once(tmp_path, state):
    sharded(tmp_path / "transformer", state)
    for name in ("model.safetensors", "pytorch_model.bin", "training_args.bin", "config.json", "._model.safetensors"):
        (tmp_path / "text_encoder").mkdir(exist_ok=True)
        (tmp_path / "text_encoder" / name).touch()
    save(state, tmp_path / "vae" / "diffusion_pytorch_model.safetensors")
    (tmp_path / "model_index.json").touch()
    (tmp_path / "transformer" / "loop").symlink_to(tmp_path)
    found = [item.path.relative_to(tmp_path).as_posix() for item in find(str(tmp_path))]
    assert found == ["text_encoder/model.safetensors", "transformer/model.safetensors.index.json"]


def test_the_tokenizer_beside_an_encoder_is_embedded(tmp_path, state, capsys):
    state["encoder.block.1.layer.0.SelfAttention.relative_attention_bias.weight"] = torch.randn(32, 4)
    folder = sharded(tmp_path / "text_encoder", state)
    assert "spiece_model" not in converted(folder, tmp_path)
    assert "spiece.model" in capsys.readouterr().out
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer" / "spiece.model").write_bytes(b"\npieces")
    assert converted(folder, tmp_path)["spiece_model"].numpy().tobytes() == b"\npieces"


@pytest.mark.parametrize("form", ["a.pt", "a.bin", "lightning.ckpt", "views.pth", "old.ckpt", "deflated.ckpt"])
def test_pickles(tmp_path, state, clean, form, monkeypatch, capsys):
    path, saved = tmp_path / form, state
    if form == "lightning.ckpt":
        module = types.ModuleType("pytorch_lightning.callbacks.model_checkpoint")
        module.ModelCheckpoint = type("ModelCheckpoint", (), {"__module__": module.__name__})
        for name in ("pytorch_lightning", module.__name__):
            monkeypatch.setitem(sys.modules, name, module)
        saved = {"state_dict": state, "epoch": 3, "callbacks": {module.ModelCheckpoint: {"best": None}}}
    if form == "views.pth":
        saved = {name: torch.stack([t.t(), t.t()])[1].t() for name, t in state.items()}
    torch.save(saved, path, _use_new_zipfile_serialization=form != "old.ckpt")
    if form == "deflated.ckpt":
        original = zipfile.ZipFile(io.BytesIO(path.read_bytes()))
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in original.namelist():
                archive.writestr(name, original.read(name))
    assert_same(converted(path, tmp_path), clean)
    assert ("into RAM whole" in capsys.readouterr().out) == (form in ("old.ckpt", "deflated.ckpt"))


@pytest.mark.parametrize("name", ["A.SAFETENSORS", "a.sft", "a.Sft", "mes modèles/雪 [v2] (1).safetensors", "a.ckpt"])
def test_the_name_of_a_file_changes_nothing(tmp_path, state, clean, name):
    save(state, tmp_path / "in" / name)
    assert convert(tmp_path / "in", "-o", tmp_path / "sortie é") == 0
    (result,) = (tmp_path / "sortie é").rglob("*.safetensors")
    assert_same(load_file(result), clean)


def test_links_as_the_hugging_face_cache_makes_them(tmp_path, state, clean):
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(list(sharded(tmp_path / "blobs", state).iterdir())):
        (tmp_path / "snapshot" / file.name).symlink_to(file.rename(file.with_name(f"{number:040}")))
    (tmp_path / "linked").symlink_to(tmp_path / "snapshot")
    assert_same(converted(tmp_path / "linked", tmp_path), clean)


def test_a_link_to_one_file_finds_its_config_and_shards(tmp_path, state, clean):
    (tmp_path / "link.safetensors").symlink_to(sharded(tmp_path / "m", state) / "model-00001-of-00002.safetensors")
    assert_same(converted(tmp_path / "link.safetensors", tmp_path), clean)
    folder = checkpoint(tmp_path / "n", two_layers(fixture_layer("modelopt")[0]), {"quant_method": "modelopt"})
    (tmp_path / "other.safetensors").symlink_to(folder / "model.safetensors")
    assert_same(converted(tmp_path / "other.safetensors", tmp_path / "a"), converted(folder, tmp_path / "b"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_json_saved_by_windows_tools(tmp_path, encoding):
    folder = sharded(tmp_path / "m", two_layers(fixture_layer("modelopt")[0]))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    (folder / "config.json").write_text("{}")
    wanted = converted(folder, tmp_path / "a")
    for file in folder.glob("*.json"):
        text = json.dumps({"by": "Zoë"} | json.loads(file.read_text()), indent=4, ensure_ascii=False)
        file.write_text(text, encoding, newline="\r\n")
    assert_same(converted(folder, tmp_path / "b"), wanted)
