"""Each quantized source gives what its own decoder gives, within the error of 6 bits."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from source_support import (
    DOWN,
    UP,
    assert_matches,
    checkpoint,
    comfy_layer,
    converted,
    fixture_layer,
    sharded,
    two_layers,
    under,
)
from support import convert, header_of, needs_kitchen_oracle, needs_odd_widths, save, toy_model

from comfy_w6a8.ops.formats import decoding, dense_weight
from comfy_w6a8.ops.sources import integers, open_source
from testbed.metrics import relative_error


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(decoding, "_PIECE", 1)  # 128 rows, so that every decoder meets several pieces and a short one


@pytest.fixture
def ct():
    return pytest.importorskip("compressed_tensors")


def weight(*shape):
    shape = shape or (320, 256)
    return torch.randn(shape) * torch.rand(*shape[:-1], 1).add(0.1) * 0.05


def both(decoded):
    return {f"{UP}.weight": decoded, f"{DOWN}.weight": decoded}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_plain_fp8_leaves_no_fp8_without_a_marker(tmp_path, capsys, dtype):
    state = toy_model(dtype=dtype)
    result = converted(save(state, tmp_path / "a.safetensors"), tmp_path)
    assert_matches(result, state)
    assert result["blocks.0.norm.weight"].dtype == torch.bfloat16
    assert result["out.weight"].dtype == dtype and "out.comfy_quant" in result
    assert "are FP8 already" in capsys.readouterr().out


@pytest.mark.parametrize("case", ["e4m3", "e5m2"])
def test_legacy_scaled_fp8_with_a_bundled_encoder_and_a_kept_layer(tmp_path, case):
    parts, decoded = comfy_layer(case, weight())
    legacy = {"weight": parts["weight"], "scale_weight": parts["weight_scale"], "scale_input": torch.tensor(2.0)}
    state, wanted = {}, {}
    for prefix in ("model.diffusion_model.", "text_encoders.t5xxl.transformer."):
        state[f"{prefix}scaled_fp8"] = torch.empty(0, dtype=torch.float8_e4m3fn)
        for layer in (UP, DOWN, "final_layer.linear"):
            state |= under(prefix + layer, legacy)
            wanted[f"{prefix}{layer}.weight"] = decoded
    state |= under("model.diffusion_model.conv", legacy | {"weight": parts["weight"].view(320, 64, 2, 2)})
    wanted["model.diffusion_model.conv.weight"] = decoded.view(320, 64, 2, 2)
    assert_matches(converted(save(state, tmp_path / "a.safetensors"), tmp_path), wanted)


@pytest.mark.parametrize("in_header", [False, True])
@pytest.mark.parametrize("case", ["e4m3", "e5m2", "mxfp8", "int8", "int8 rows", "int8 convrot"])
def test_comfy_8_bit_formats(tmp_path, case, in_header):
    parts, decoded = comfy_layer(case, weight())
    metadata = {}
    if in_header:
        marker = json.loads(parts.pop("comfy_quant").numpy().tobytes())
        metadata["_quantization_metadata"] = json.dumps({"layers": dict.fromkeys([UP, DOWN, "out", "gone"], marker)})
    state = two_layers(parts | {"input_scale": torch.tensor(0.5)}) | under("out", parts)
    result = converted(save(state, tmp_path / "a.safetensors", metadata), tmp_path)
    assert_matches(result, both(decoded) | {"out.weight": decoded})
    assert "_quantization_metadata" not in header_of(tmp_path / "result.safetensors")


@pytest.mark.parametrize(
    "case",
    ["nvfp4", "w4a4", "w4a8", pytest.param("w6a8", marks=needs_kitchen_oracle),
     pytest.param("w5a8", marks=needs_odd_widths), pytest.param("w3a8", marks=needs_odd_widths)],
)  # fmt: skip
def test_six_bits_or_fewer_pass_through_and_can_be_decoded(tmp_path, capsys, case):
    parts, decoded = comfy_layer(case, weight())
    path = save(two_layers(parts), tmp_path / "a.safetensors")
    result = converted(path, tmp_path)
    assert "2 layers are" in capsys.readouterr().out
    assert result.keys() == two_layers(parts).keys()
    for part in parts.keys() - {"comfy_quant"}:
        assert torch.equal(*(t.reshape(-1).view(torch.uint8) for t in (result[f"{UP}.{part}"], parts[part])))
    assert relative_error(dense_weight(UP, open_source(path).by_layer()[UP]).read(), decoded) < 0.003


def test_smoothing_is_folded_into_the_columns(tmp_path):
    parts, decoded = comfy_layer("e4m3", weight())
    smoothing = torch.rand(256) + 0.5
    path = save(two_layers(parts | {"pre_quant_scale": smoothing}), tmp_path / "a.safetensors")
    assert_matches(converted(path, tmp_path), both(decoded * smoothing))


@pytest.mark.parametrize("shape", [(300, 256), (320, 250)])
def test_padded_mxfp8_stays_as_it_is(tmp_path, shape):
    parts, _ = comfy_layer("mxfp8", weight(*shape))
    result = converted(save(two_layers(parts), tmp_path / "a.safetensors"), tmp_path)
    assert result.keys() == two_layers(parts).keys()


@pytest.mark.parametrize("width", [256, 320])
def test_a_portable_file_keeps_its_int8_layers(tmp_path, width):
    state = toy_model(width=width) | {"blocks.0.odd.weight": weight(64, 320)}
    first = converted(save(state, tmp_path / "a.safetensors"), tmp_path, "--portable")
    again = converted(tmp_path / "result.safetensors", tmp_path / "again")
    assert first["blocks.0.odd.weight"].shape == (64, 320)
    assert torch.equal(again["blocks.0.odd.weight"], first["blocks.0.odd.weight"])


def test_block_fp8(tmp_path):
    codes, scales = (weight() * 2000).to(torch.float8_e4m3fn), torch.rand(3, 2) + 0.1
    state = two_layers({"weight": codes, "weight_scale_inv": scales})
    folder = checkpoint(tmp_path / "m", state, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_matches(converted(folder, tmp_path), both(codes.float() * scales.kron(torch.ones(128, 128))[:320]))


def compress(folder, weights, activations=None):
    """A checkpoint from compressed-tensors' ModelCompressor, and what that decompresses it to."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def block(*names):
        return torch.nn.ModuleDict({name: torch.nn.Linear(256, 320, bias=False) for name in names})

    experts = torch.nn.ModuleList([block("up", "down"), block("up", "down")])
    model = torch.nn.ModuleDict({"blocks": torch.nn.ModuleList([block("up", "down", "delicate")])})
    model.blocks[0]["experts"] = experts
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(model, QuantizationConfig(config_groups={"a": group}, ignore=["blocks.0.delicate"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight.data = weight()
            low, high = module.weight.data.view(320, module.weight_scale.shape[-1], -1).aminmax(dim=2)
            whole = generate_gparam(low.min(), high.max()) if hasattr(module, "weight_global_scale") else None
            scale, zero = calculate_qparams(low, high, module.quantization_scheme.weights, whole)
            for name, value in {"scale": scale, "zero_point": zero, "global_scale": whole}.items():
                if hasattr(module, f"weight_{name}"):
                    getattr(module, f"weight_{name}").data = value
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    sharded(folder, {name: tensor.contiguous() for name, tensor in model.state_dict().items()})
    compressor.update_config(str(folder))
    compressor.decompress_model(model)
    return {name: tensor for name, tensor in model.state_dict().items() if name.endswith(".weight")}


A8 = {"num_bits": 8, "strategy": "token", "dynamic": True}
MX = {"type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


@pytest.mark.parametrize(
    ("weights", "activations", "note"),
    [
        ({"num_bits": 6, "group_size": 32}, A8, "no smaller"),
        ({"num_bits": 6, "group_size": 32, "symmetric": False}, None, "no smaller"),
        ({"num_bits": 4, "group_size": 128}, None, "larger"),
        ({"num_bits": 4, "group_size": 32, "symmetric": False}, None, "larger"),
        ({"num_bits": 8, "strategy": "channel"}, None, "error adds"),
        ({"num_bits": 8, "strategy": "channel"}, A8, "error adds"),
        ({"num_bits": 8, "type": "float", "strategy": "channel"}, A8 | {"type": "float"}, "error adds"),
        (NVFP4 | {"scale_dtype": torch.float8_e4m3fn, "zp_dtype": torch.float8_e4m3fn}, None, "larger"),
        (MX | {"num_bits": 4}, None, "MXFP4 already"),
        (MX | {"num_bits": 8}, None, "MXFP8 already"),
    ],
    ids=["w6a8", "int6 zeros", "int4", "int4 zeros", "w8a16", "w8a8", "fp8", "nvfp4", "mxfp4", "mxfp8"],
)
def test_compressed_tensors(tmp_path, capsys, ct, weights, activations, note):
    wanted = compress(tmp_path / "m", weights, activations)
    result = converted(tmp_path / "m", tmp_path)
    assert_matches(result, wanted)
    assert "blocks.0.experts.1.down.weight_s_rel" in result
    assert torch.equal(result["blocks.0.delicate.weight"], wanted["blocks.0.delicate.weight"])
    assert note in capsys.readouterr().out


INT6 = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": {"num_bits": 6, "group_size": 32}}}}


@pytest.mark.parametrize(
    ("name", "scheme"),
    [
        ("padded_int6", INT6 | {"version": "0.21.0"}),
        ("awq", {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}),
        ("modelopt", {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    ],
)
def test_fixtures_of_other_writers(tmp_path, ct, name, scheme):
    parts, decoded = fixture_layer(name)
    copies = {"qweight": 1, "qzeros": 1, "scales": 1, "weight": 0, "weight_scale": 0} if name != "padded_int6" else {}
    parts |= {part: torch.cat([parts[part]] * 3, dim) for part, dim in copies.items() if part in parts}
    decoded = decoded.repeat(3 if copies else 1, 1)
    assert_matches(converted(checkpoint(tmp_path / "m", two_layers(parts), scheme), tmp_path), both(decoded))


def test_columns_in_activation_order(tmp_path, ct):
    parts, decoded = fixture_layer("padded_int6")
    groups = torch.randperm(128) // 32
    scales = parts["weight_scale"]
    wanted = decoded / scales.repeat_interleave(32, 1) * scales[:, groups]
    folder = checkpoint(tmp_path / "m", two_layers(parts | {"weight_g_idx": groups.int()}), INT6)
    assert_matches(converted(folder, tmp_path), both(wanted))


def bit_stream(codes, bits):
    """Each row as one little-endian number, cut into words."""
    rows = [sum(code << bits * at for at, code in enumerate(row)) for row in codes.flatten(0, -2).tolist()]
    raw = b"".join(row.to_bytes(-(-codes.shape[-1] * bits // 32) * 4, "little") for row in rows)
    return torch.frombuffer(bytearray(raw), dtype=torch.int32).view(*codes.shape[:-1], -1)


def test_the_bit_order_is_the_published_one():
    words = bit_stream(torch.arange(32)[None], 6)[0].tolist()
    assert " ".join(f"{word % 2**32:08x}" for word in words) == "440c2040 a2481c61 3ce34c2c 544d2450 a6585d65 7de75c6d"


@given(st.integers(1, 8), st.integers(1, 100))
def test_any_bit_stream_unpacks(bits, columns):
    pytest.importorskip("compressed_tensors")
    codes = torch.randint(1 << bits, (3, columns))
    assert torch.equal(integers._unpack_stream(bit_stream(codes, bits), bits, columns), codes - 2.0 ** (bits - 1))


@pytest.mark.parametrize("extra", ["", "zero_point", "float zero_point", "weight_scale_2", "hadamard"])
def test_native_humming(tmp_path, ct, extra):
    hadamard = pytest.importorskip("scipy.linalg").hadamard
    codes, scales = torch.randint(64, (3, 192, 256)), torch.randn(3, 192, 8).bfloat16()
    zeros = torch.randint(24, 40, scales.shape) if "zero" in extra else torch.full(scales.shape, 32)
    wanted = (codes - zeros.repeat_interleave(32, -1)) * scales.float().repeat_interleave(32, -1)
    parts = {"weight": bit_stream(codes, 6), "weight_scale": scales}
    scheme = {"quant_method": "humming", "dtype": "int4", "group_size": 32, "dynamic": {"+:blocks": {"dtype": "int6"}}}
    if "zero" in extra:
        parts["zero_point"] = zeros.bfloat16() if "float" in extra else bit_stream(zeros.mT, 6).mT
    elif extra == "weight_scale_2":
        parts[extra] = torch.rand(3, 1) + 1
        wanted *= parts[extra][..., None]
    elif extra:
        scheme["hadamard_block_size"] = 128
        wanted = (wanted.view(-1, 128) @ torch.tensor(hadamard(128)).float() / 128**0.5).view(wanted.shape)
    first = {part: tensor[0] for part, tensor in parts.items()}
    folder = checkpoint(tmp_path / "m", two_layers(first) | under("blocks.0.experts", parts), scheme)
    assert_matches(converted(folder, tmp_path), both(wanted[0]) | {"blocks.0.experts.weight": wanted})


def test_a_bank_of_experts_in_compressed_tensors(tmp_path, ct):
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(targets=["Linear"], **INT6["config_groups"]["a"])
    bank = weight(3, 192, 128)
    parts = Compressor.compress({"weight": bank, "weight_scale": bank.unflatten(2, (4, 32)).abs().amax(3) / 31}, scheme)
    plain, decoded = fixture_layer("padded_int6")
    folder = checkpoint(tmp_path / "m", two_layers(plain) | under("blocks.0.experts", parts), INT6)
    wanted = both(decoded) | {"blocks.0.experts.weight": Compressor.decompress(parts, scheme)["weight"]}
    assert_matches(converted(folder, tmp_path), wanted)


def test_mxfp4_experts_get_comfys_names_and_order(tmp_path, capsys):
    mxfp4 = pytest.importorskip("transformers.integrations.mxfp4")
    blocks, scales = torch.randint(256, (2, 192, 4, 16)).byte(), torch.randint(120, 124, (2, 192, 4)).byte()
    others = {f"self_attn.{name}.weight": weight(64, 128) for name in ("q_proj", "o_proj")}
    others["self_attn.sinks"], bias = torch.randn(4), torch.randn(2, 192)
    bank = {"_blocks": blocks, "_scales": scales, "_bias": bias}
    state = under("model.layers.0", others | {f"mlp.experts.down_proj{end}": t for end, t in bank.items()})
    folder = checkpoint(tmp_path / "m", state, {"quant_method": "mxfp4"})
    (folder / "tokenizer.json").write_text("{}")
    wanted = others | under("mlp.experts.down_proj", {"weight": mxfp4.convert_moe_packed_tensors(blocks, scales).mT})
    wanted = under("layers.0", wanted | {"mlp.experts.down_proj.bias": bias})
    assert_matches(converted(folder, tmp_path), wanted | {"tokenizer_json": torch.tensor(list(b"{}"))})
    assert "MXFP4 already. At 6 bits the weights become larger" in capsys.readouterr().out
    assert convert(folder, "--dry-run", "--keep", "experts") == 0
    assert "1 stacked bank of experts in BF16, which is larger" in capsys.readouterr().out
