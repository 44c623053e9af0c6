"""Compiles the Triton kernels for one architecture with no GPU, and prints each one's shared memory."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import testbed  # noqa: F401
from comfy_w6a8.kernels.triton import gemm, search
from comfy_w6a8.kernels.triton.prepare import prepare_kernel, settings

ARCH = int(sys.argv[1])
OPTIONS = ("num_warps", "num_stages", "enable_fp_fusion")


def build(kernel, types, constants):
    signature = dict(zip(kernel.arg_names, types.split() + ["constexpr"] * 9, strict=False))
    loose = set(kernel.do_not_specialize)
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, (name, kind) in enumerate(signature.items())
        if kind[0] in "*i" and name not in loose
    }
    source = triton.compiler.ASTSource(
        kernel, signature, {k: v for k, v in constants.items() if k not in OPTIONS}, aligned
    )
    options = {k: v for k, v in constants.items() if k in OPTIONS}
    compiled = triton.compile(source, GPUTarget("cuda", ARCH, 32), options)
    assert compiled.asm["cubin"]
    print(kernel.__name__, compiled.metadata.shared)


for dtype, scales, k, rotation, bits, act in (
    ("bf16", "u8", 3072, 256, 6, "gelu_tanh"),
    ("fp16", "fp32", 640, 64, 4, "swiglu"),
    ("fp32", "u8", 18432, 256, 6, None),
    ("bf16", "u8", 320, 64, 5, None),
    ("bf16", "u8", 320, 64, 3, None),
):
    build(
        prepare_kernel, f"*{dtype} *i8 *fp32 *i8 *{scales} *i8 *fp32 i32 i32 i32", settings(k, rotation, 16, bits, act)
    )
for dtype, tile in (("bf16", "tiled"), ("fp32", "narrow")):
    build(gemm.portable_kernel, f"*i8 *i8 *{dtype} *fp32 *fp32 *{dtype} i32 i32 i32 i32 i32", gemm.TILES[tile])
build(search.search_kernel, "*fp32 *fp32 *fp32 *fp32 *u8 *u8 i32 i32", search.settings(16, True, True))
if ARCH == 90:
    for dtype, name in ((torch.bfloat16, "bf16"), (torch.float32, "fp32")):
        tile = gemm.tma_tile(dtype)
        maps = f"tensordesc<i8[128,128]> tensordesc<i8[{tile['BN']},128]> tensordesc<{name}[128,{tile['BN']}]>"
        build(gemm.tma_kernel, f"{maps} *fp32 *fp32 *{name} i32 i32 i32 i32", tile)
