"""Whatever is in a header, a marker or a config, the answer is a source that can be read or a W6A8Error."""

import contextlib
import json
import os
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from source_support import COMFY, UP, checkpoint, comfy_layer, fixture_layer, two_layers, write_gguf
from support import needs_kitchen_oracle, needs_odd_widths, save

from comfy_w6a8.ops import W6A8Error, bounded_json
from comfy_w6a8.ops.files import safetensors_io
from comfy_w6a8.ops.formats import FORMATS, dense_weight, marker_tensor
from comfy_w6a8.ops.planning.options import Options
from comfy_w6a8.ops.planning.planner import make_plan
from comfy_w6a8.ops.sources import open_source
from testbed import peak_ram

fuzz = settings(max_examples=int(os.environ.get("W6A8_FUZZ_EXAMPLES", 40)))
numbers = st.sampled_from([-1, 0, 1, 3, 4, 6, 16, 32, 64, 256, 2**31, 2**63, 10**30, 0.5, float("inf"), float("nan")])
texts = st.text('[]{}",\\a\u96ea', max_size=6) | st.sampled_from([*safetensors_io.DTYPES, *FORMATS, "int6", "\ud800"])
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read_or_refuse(path):
    with contextlib.suppress(W6A8Error):
        source = open_source(path)
        safetensors_io.file_size(make_plan(source, Options()).specs(source), source.metadata)
        for entry in source.tensors.values():
            tensor = entry.read()
            assert (tensor.shape, tensor.dtype) == entry.spec
        parts = source.by_layer()
        for layer in source.stored:
            dense_weight(layer, parts[layer]).read()


def mutated(data, value):
    """`value` with one of its leaves or branches replaced."""
    if not isinstance(value, dict | list) or not value or data.draw(st.integers(0, 7)) == 7:
        return data.draw(values)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    copy = value.copy()
    copy[key] = mutated(data, value[key])
    return copy


def layers(case):
    return two_layers(comfy_layer(case, torch.randn(64, 256))[0])


WRITTEN = {"w6a8": needs_kitchen_oracle, "w5a8": needs_odd_widths, "w3a8": needs_odd_widths}  # by a newer kitchen
cases = st.sampled_from([case for case in COMFY if case not in WRITTEN or not WRITTEN[case].args[0]])


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, inner), default=0) if isinstance(value, dict | list) else 0


@fuzz
@given(values, st.integers(1, 3))
def test_depth_is_measured_outside_strings(value, limit):
    text = json.dumps({"a": value})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bounded_json, "MAX_DEPTH", limit)
        with pytest.raises(W6A8Error, match="deeper") if 1 + depth_of(value) > limit else contextlib.nullcontext():
            assert json.dumps(bounded_json.parse_object(text.encode(), "it", "Retry")) == text


def test_json_too_deep_for_python_is_refused_by_the_limit():
    with pytest.raises(W6A8Error, match="deeper than the limit"):
        bounded_json.parse_object(b'{"a":' + b"[" * 1_000_000, "it", "Retry")


@fuzz
@given(cases, st.data())
def test_safetensors_headers(folder, case, data):
    raw = save(layers(case), folder / "a.safetensors", {"a": "b"}).read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    header = json.dumps(mutated(data, json.loads(raw[8:end]))).encode()
    (folder / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + raw[end:])
    read_or_refuse(folder / "a.safetensors")


@fuzz
@given(cases, st.booleans(), st.data())
def test_markers(folder, case, in_header, data):
    sizes = {"group_size": 16, "convrot": "convrot" in case, "convrot_groupsize": 256, "params": {"group_size": 16}}
    marker = mutated(data, sizes | COMFY[case][0])
    state = layers(case) | ({} if in_header else {f"{UP}.comfy_quant": marker_tensor(marker)})
    metadata = {"_quantization_metadata": json.dumps({"layers": {UP: marker}})} if in_header else None
    read_or_refuse(save(state, folder / "a.safetensors", metadata))


@fuzz
@given(cases, st.lists(st.sampled_from([0, 1, 2, 16, 64, 128]), max_size=3), st.data())
def test_parts_of_any_shape_and_type(folder, case, shape, data):
    state = layers(case)
    dtype = data.draw(st.sampled_from(["U8", "I8", "I32", "F32", "BF16", "F8_E4M3"]))
    state[data.draw(st.sampled_from(list(state)))] = torch.ones(shape).to(safetensors_io.DTYPES[dtype])
    read_or_refuse(save(state, folder / "a.safetensors"))


GROUP = {"num_bits": 6, "group_size": 32, "symmetric": True, "type": "int", "block_structure": None}
SCHEMES = {
    "padded_int6": {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": GROUP}}},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"},
    "humming": {"quant_method": "humming", "dtype": "int6", "group_size": 32, "hadamard_block_size": 0, "dynamic": {}},
}


@fuzz
@given(st.sampled_from(list(SCHEMES)), st.data())
def test_configs(folder, name, data):
    humming = {"weight": torch.ones(64, 24, dtype=torch.int32), "weight_scale": torch.ones(64, 4)}
    parts = humming if name == "humming" else fixture_layer(name)[0]
    read_or_refuse(checkpoint(folder / "m", two_layers(parts), mutated(data, SCHEMES[name])) / "model.safetensors")


@fuzz
@given(
    st.sampled_from(["safetensors", "gguf", "ckpt"]),
    st.lists(st.tuples(st.integers(0, 700), st.sampled_from([0, 1, 2, 8, 9, 34, 128, 255])), min_size=1, max_size=3),
)
def test_damaged_bytes(folder, kind, changes):
    path = folder / f"b.{kind}"
    state = {f"blk.0.{name}.weight": torch.ones(64, 64) for name in ("attn_q", "ffn_up")}
    state["token_embd.weight"] = torch.ones(64, 8)

    def fields(writer):
        writer.add_head_count(2)
        writer.add_token_list(["a", "b"])

    if kind == "gguf":
        write_gguf(path, state, "llama", fields=fields)
    else:
        (save if kind == "safetensors" else torch.save)(state, path)
    raw = bytearray(path.read_bytes())
    for position, byte in changes:
        raw[position] = byte
    path.write_bytes(raw)
    read_or_refuse(path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_past_a_limit_are_refused_in_little_memory(tmp_path):
    for name, (problem, _, peak) in peak_ram.of_refusals(tmp_path, 3_000_000).items():
        assert "limit" in problem and peak < 200 << 20, name
