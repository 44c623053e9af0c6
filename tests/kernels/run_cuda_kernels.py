"""Launches the named CUDA kernels, or all, on ragged shapes, for compute-sanitizer to watch."""

import sys

import torch

import benchmarks  # noqa: F401
from comfy_w6a8.kernels import Fusion, cuda, selftest
from comfy_w6a8.kernels.types import DispatchKey


def normal(*shape):
    return torch.randn(shape).bfloat16().cuda()


def step(title, work, *arguments):
    # If the sanitizer ends the process, the last line says in which step.
    print(title, flush=True)
    work(*arguments)
    torch.cuda.synchronize()


# racecheck crashes in cuBLAS's kernels for Hopper, so torch's share of a branch runs on the CPU.
torch.nn.functional.linear = lambda x, weight: (x.cpu() @ weight.cpu().t()).cuda()
torch.Tensor.addmm_ = lambda out, a, b: out.add_((a.cpu() @ b.cpu()).cuda())

for m, n, k in (
    (1, 77, 320),
    (1, 1500, 3328),
    (20, 264, 256),
    (77, 136, 1536),
    (300, 520, 704),
    (260, 17000, 256),
    (3, 40, 16640),
):
    kind = DispatchKey(torch.device("cuda", 0), torch.bfloat16, 64 if k % 256 else 256)
    weight = selftest.random_weight(kind, n, k)
    branch = Fusion(None, None, 0.0, normal(m, n), normal(n), normal(8, k), normal(n, 8))
    swiglu = branch._replace(act="swiglu", lead=normal(m, 48))
    for name, kernel in cuda.linear_kernels(kind).items():
        if sys.argv[1:] and name not in sys.argv[1:]:
            continue
        step(f"{name} {m} {n} {k}", kernel, normal(m, k), weight, normal(n), None)
        step(f"{name} {m} {n} {k} with SwiGLU", kernel, normal(m, 2 * k)[:, 96:], weight, None, swiglu)
        step(f"{name} {m} {n} {k} with a branch", kernel, normal(m, k), weight, None, branch)
step("head_norm", cuda.head_norm, normal(2, 7, 3, 3, 64).permute(2, 0, 3, 1, 4)[2], normal(64), 1e-6)
rotated = normal(5, 1344).float()
cuda.fit_groups(rotated, rotated.abs().amax(dim=1)[None] / 127, 48, True, torch.rand_like(rotated))
torch.cuda.synchronize()
print("finished")
