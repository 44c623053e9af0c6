"""Launches the named CUDA kernels, or all, on ragged shapes, for compute-sanitizer to watch."""

import sys

import torch

import testbed  # noqa: F401
from comfy_w6a8.kernels import Fusion, Packed, codec, cuda, eager, operands, selftest, unfused
from comfy_w6a8.kernels.types import Call, DispatchKey, Heads, Rope

OPERATIONS = cuda.BACKEND.operations


def normal(*shape):
    return torch.randn(shape).bfloat16().cuda()


def step(title, work, *arguments):
    # If the sanitizer ends the process, the last line says in which step.
    print(title, flush=True)
    work(*arguments)
    torch.cuda.synchronize()


# racecheck crashes in cuBLAS's kernels for Hopper, so torch's share of a branch runs on the CPU.
codec.product = lambda a, b: (a.cpu() @ b.cpu()).cuda()
torch.Tensor.addmm_ = lambda out, a, b: out.add_((a.cpu() @ b.cpu()).cuda())

for m, n, k in (
    (1, 77, 320),
    (1, 1500, 3328),
    (20, 264, 256),
    (77, 136, 1536),
    (300, 520, 704),
    (260, 17000, 256),
    (3, 40, 16640),
    (130, 264, 2304),
):
    for bits in (6, 5, 4, 3, 8) if n < 1000 else (6,):
        key = DispatchKey(torch.device("cuda", 0), torch.bfloat16, 64 if k % 256 else 256, bits=bits)
        weight, down, x = selftest.random_weight(key, n, k), normal(40, k), normal(m, k)
        down_int8 = Packed.of_int8(*eager.quantize_activations(down, key.rotation), key.rotation)
        plain, branched = (
            operands.layer(x, weight, normal(n)),
            operands.layer(x, weight, None, down, normal(n, 40), down_int8),
        )
        gated = Fusion(
            "swiglu", residual=normal(m, n), residual_scale=normal(m, n), prefix=normal(m, 48), in_place=True
        )
        index = torch.zeros(m, dtype=torch.int32).cuda()
        norm = Fusion(
            "layer_norm", normal(k), 1e-6, act_bias=normal(k), scale=normal(k), shift=normal(k), vector_index=index
        )
        calls = {"twice": (x, [plain, plain], Fusion()), "with a norm and a branch": (x, [branched], norm)}
        if bits == 6:
            calls["with SwiGLU and a gate"] = normal(m, 2 * k)[:, 96:], [plain], gated
            calls["with a sigmoid gate"] = x, [plain], Fusion("sigmoid_gate", scale=normal(m, k))
        for name, kernel in cuda.BACKEND.linear_kernels(key).items():
            for title, arguments in calls.items():
                if name in (sys.argv[1:] or [name]) and kernel.suits(call := Call.of(*arguments)):
                    step(f"{name} {m} {n} {k} at {bits} bits, {title}", unfused.bind(kernel, call), *arguments)

step("head_norm", OPERATIONS["head_norm"], normal(2, 7, 3, 3, 64).permute(2, 0, 3, 1, 4)[2], normal(64), 1e-6)
step(
    "norm_residual", OPERATIONS["norm_residual"], normal(6, 1096), normal(1096), 1e-6, normal(6, 1096), normal(2, 1096)
)
for span, rope in ((64, Rope(normal(1, 7, 1, 32, 2, 2).float())), (1088, Rope(normal(2, 7, 17, 24, 2, 2), True))):
    heads = [Heads(normal(2, 7, 1088), normal(2, 7, 1088), weight) for weight in (normal(span), normal(span), None)]
    step("qk_rope", OPERATIONS["qk_rope"], *heads, 64, rope)
gated = Fusion(residual=normal(6, 1096), residual_scale=normal(2, 1096), in_place=True)
step("gated_residual", OPERATIONS["gated_residual"], normal(6, 1096), gated)
for x, fusion in (
    (normal(6, 2 * 8440)[:, 96:], Fusion("swiglu", prefix=normal(6, 48))),
    (normal(6, 8440), Fusion("layer_norm", normal(8440), 1e-6, scale=normal(2, 8440), shift=normal(6, 8440))),
):
    step(f"kronecker_mix with {fusion.act}", OPERATIONS["kronecker_mix"], x, fusion, normal(7, 5), 1688)
rotated = normal(5, 1344).float()
for bits in (6, 5):
    OPERATIONS["fit_groups"](rotated, rotated.abs().amax(dim=1)[None] / 127, 48, True, torch.rand_like(rotated), bits)
torch.cuda.synchronize()
print("finished")
