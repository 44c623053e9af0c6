"""Sources as each format's own writer makes them."""

import json
import re
from pathlib import Path

import pytest
import torch
from comfy_kitchen import tensor as kitchen
from safetensors.torch import load_file
from support import convert, save

from comfy_w6a8 import kernels
from comfy_w6a8.ops.formats import MARKER, Entry, dense_weight, marker_tensor
from testbed.metrics import relative_error

BOUND = 0.023  # relative L2 between a result and what the source's own decoder gives
UP, DOWN = "blocks.0.up", "blocks.0.down"

# A case's marker, kitchen layout and arguments of that layout's quantizer.
COMFY = {
    "e4m3": ({"format": "float8_e4m3fn"}, "TensorCoreFP8Layout", {"scale": "recalculate"}),
    "e5m2": ({"format": "float8_e5m2"}, "TensorCoreFP8Layout", {"scale": "recalculate", "dtype": torch.float8_e5m2}),
    "mxfp8": ({"format": "mxfp8"}, "TensorCoreMXFP8Layout", {}),
    "int8": ({"format": "int8_tensorwise"}, "TensorWiseINT8Layout", {}),
    "int8 rows": ({"format": "int8_tensorwise"}, "TensorWiseINT8Layout", {"per_channel": True}),
    "int8 convrot": (
        {"format": "int8_tensorwise", "params": {"convrot": True, "convrot_groupsize": 64}},
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
    ),
    "nvfp4": ({"format": "nvfp4"}, "TensorCoreNVFP4Layout", {}),
    "w4a4": ({"format": "convrot_w4a4"}, "TensorCoreConvRotW4A4Layout", {}),
    "w4a8": ({"format": "asym_w4a8_int8"}, "AsymW4A8Int8Layout", {}),
    "w6a8": ({"format": "w6a8_int8"}, "AsymW4A8Int8Layout", {"bits": 6}),
    "w5a8": ({"format": "w5a8_int8"}, "AsymW4A8Int8Layout", {"bits": 5}),
    "w3a8": ({"format": "w3a8_int8"}, "AsymW4A8Int8Layout", {"bits": 3}),
}


def under(layer, parts):
    return {f"{layer}.{part}": tensor.clone(memory_format=torch.contiguous_format) for part, tensor in parts.items()}


def comfy_layer(case, weight):
    """A layer's tensors from comfy-kitchen's writer, and what its decoder gives."""
    marker, layout, arguments = COMFY[case]
    codes, params = getattr(kitchen, layout).quantize(weight.float(), **arguments)
    packed = kitchen.QuantizedTensor(codes, layout, params)
    return packed.state_dict("weight") | {"comfy_quant": marker_tensor(marker)}, packed.dequantize()


def fixture_layer(name):
    parts = load_file(Path(__file__).with_name("fixtures") / f"{name}.sft")
    return parts, parts.pop("decoded")


def two_layers(parts):
    """The least that counts as a block."""
    return under(UP, parts) | under(DOWN, parts)


def checkpoint(folder, state, scheme):
    """A folder as transformers saves it."""
    save(state, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": scheme}))
    return folder


def sharded(folder, state, count=2, index=True):
    """Deals the tensors out in turn, so that a weight and its scale land in different shards."""
    names = [f"model-{number + 1:05}-of-{count:05}.safetensors" for number in range(count)]
    places = {key: names[position % count] for position, key in enumerate(state)}
    for name in names:
        save({key: state[key] for key in state if places[key] == name}, folder / name)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


def write_gguf(path, state, architecture="flux", kind="Q8_0", fields=lambda writer: None):
    """Returns the tensors as the gguf library reads them back."""
    gguf = pytest.importorskip("gguf")
    writer, kind = gguf.GGUFWriter(path, architecture), gguf.GGMLQuantizationType[kind]
    fields(writer)
    for name, tensor in state.items():
        values = tensor.float().numpy()
        if tensor.dim() > 1 and tensor.shape[-1] % 32 and tensor.numel() % 256 == 0:  # as ComfyUI-GGUF's converter does
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(tensor.shape))
            values = values.reshape(-1, 256)
        if values.ndim == 2 and values.shape[1] % 32 == 0:
            writer.add_tensor(name, gguf.quants.quantize(values, kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, values)
    finish_gguf(writer)
    tensors = gguf.GGUFReader(path).tensors
    return {
        t.name: torch.tensor(gguf.quants.dequantize(t.data, t.tensor_type)).view(state[t.name].shape) for t in tensors
    }


def write_q8_cr(path, state, marker=None, architecture="flux", fields=lambda writer: None):
    """A state of "int8 convrot" layers, as the converter of molbal's ComfyUI-GGUF stores it."""
    gguf = pytest.importorskip("gguf")
    writer = gguf.GGUFWriter(path, architecture)
    fields(writer)
    if marker is None:
        marker = {"format": "int8_tensorwise", "convrot": True, "weight_rotated": True, "per_row": True}
        marker["convrot_groupsize"] = 64
    value = json.dumps(marker) if isinstance(marker, dict) else marker
    for name, tensor in state.items():
        if name.endswith(".comfy_quant"):
            field = f"comfy.gguf.quant.{name.removesuffix('comfy_quant')}weight"
            writer.add_key_value(field, value, gguf.GGUFValueType.get_type(value))
        elif tensor.dtype == torch.bfloat16:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.numpy())
    finish_gguf(writer)
    return path


def finish_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def converted(source, folder, *flags):
    """The tensors of the result."""
    output = folder / "result.safetensors"
    assert convert(source, "-o", output, "--force", *flags) == 0
    return load_file(output)


def refusal(source, capsys):
    """The one line with which the converter refuses it, before any work."""
    assert convert(source, "--dry-run") == 1
    (message,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    return message


def dense(state):
    """A result with its layers decoded."""
    state = dict(state)
    for layer in [name.removesuffix(".comfy_quant") for name in state if name.endswith(".comfy_quant")]:
        marker = json.loads(state.pop(f"{layer}.comfy_quant").numpy().tobytes())
        if marker["format"] != "w6a8_int8":  # an embedding, a head, or a layer that stays as it is stored
            parts = {name: state.pop(name) for name in list(state) if re.fullmatch(rf"{layer}\.\w+(?<!bias)", name)}
            entries = {name.rpartition(".")[2]: Entry.of(tensor) for name, tensor in parts.items()}
            state[f"{layer}.weight"] = dense_weight(layer, entries | {MARKER: Entry.of(marker_tensor(marker))}).read()
            continue
        scales = state.pop(f"{layer}.weight_s_rel").view(torch.uint8), state.pop(f"{layer}.weight_s_channel")
        rows = state[f"{layer}.weight"].shape[:-1]  # a bank has two such sizes
        tensors = (tensor.flatten(0, len(rows) - 1) for tensor in (state[f"{layer}.weight"], *scales))
        packed = kernels.Packed(*tensors, marker["group_size"], marker["convrot_groupsize"])
        state[f"{layer}.weight"] = kernels.dequantize(packed).unflatten(0, rows)
    return state


def assert_matches(result, wanted):
    """The result has 6-bit layers, and just the wanted tensors, each within the bound."""
    assert any(name.endswith(".weight_s_rel") for name in result)
    found = dense(result)
    assert {name: t.shape for name, t in found.items()} == {name: t.shape for name, t in wanted.items()}
    errors = {name: relative_error(found[name].float(), tensor.float()) for name, tensor in wanted.items()}
    worst = max(errors, key=errors.get)
    print(f"worst error {errors[worst]:.4f}")
    assert all(error < BOUND for error in errors.values()), worst
