"""The pack's GGUF decoders give the bits that the gguf library gives, from any bytes."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from source_support import finish_gguf
from support import needs_gpu

from comfy_w6a8.ops.sources import open_source
from comfy_w6a8.ops.sources.gguf_blocks import DECODERS

gguf = pytest.importorskip("gguf")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def random_blocks(kind, count, seed):
    """Their scales include subnormal numbers, infinities and NaN."""
    return np.random.default_rng(seed).integers(0, 256, (count, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)


def by_the_library(blocks, kind):
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(blocks.reshape(1, -1), kind)).view(len(blocks), -1)


def assert_same_bits(found, wanted):
    """But for the payload of a NaN, which differs between processors."""
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    assert torch.equal(found.isnan(), wanted.isnan())
    assert torch.equal(*(tensor.masked_fill(wanted.isnan(), 0).view(torch.uint8) for tensor in (found, wanted)))


@devices
@pytest.mark.parametrize("name", DECODERS)
@given(st.integers(1, 200), st.integers(0, 2**32))
def test_any_blocks(name, device, count, seed):
    kind = gguf.GGMLQuantizationType[name]
    blocks = random_blocks(kind, count, seed)
    found = DECODERS[name](torch.from_numpy(blocks).to(device))
    assert found.device.type == device
    assert_same_bits(found.cpu(), by_the_library(blocks, kind))


@devices
@pytest.mark.parametrize("name", [*DECODERS, "BF16", "F16", "IQ3_S", "TQ2_0"])
def test_a_tensor_of_a_file(tmp_path, name, device):
    """It is larger than the piece that is decoded at a time. The library decodes the last two types."""
    kind, shape = gguf.GGMLQuantizationType[name], (1100, 1024 if device == "cpu" else 4096)
    blocks = random_blocks(kind, shape[0] * shape[1] // gguf.GGML_QUANT_SIZES[kind][0], 0)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", "wan")
    writer.add_tensor("table", blocks.reshape(shape[0], -1), raw_dtype=kind)
    finish_gguf(writer)
    found = open_source(tmp_path / "a.gguf").tensors["table"].read(torch.device(device))
    assert found.device.type == device or name not in DECODERS
    assert_same_bits(
        found.cpu(), by_the_library(blocks, kind).view(shape).to(torch.half if name == "F16" else torch.bfloat16)
    )
