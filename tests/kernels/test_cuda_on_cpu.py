"""The arithmetic and the addressing of the CUDA decoders and search, compiled for the CPU, against eager."""

import ctypes
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from weight_support import every_code_under_every_scale

from comfy_w6a8.kernels import eager
from comfy_w6a8.kernels.cuda import arguments, operands, programs, structs, tiles
from comfy_w6a8.kernels.selftest import random_weight
from comfy_w6a8.kernels.types import DispatchKey, Fit

pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
KEY = DispatchKey(torch.device("cpu"), torch.float32, 64)


def as_call(ptx):
    return f"{ptx[1].replace('.', '_')}({', '.join(re.findall(r'[rfh].[(](.+?)[)](?:,| :|$)', ptx[2]))});"


@pytest.fixture(scope="module", params=[(750, 6), (860, 5)], ids=["sm_75", "sm_86"])
def build(request, tmp_path_factory):
    """One for each way of clamping, each with the search of one width."""
    (arch, bits), folder = request.param, tmp_path_factory.mktemp("cuda")
    for name in ("decode.cuh", "decode_rows.cuh", "search.cu"):
        source = Path(programs.__file__).with_name(name).read_text()
        (folder / name).write_text(re.sub(r'asm\("(\S+) [^"]*" :(.*)\);', as_call, source))
    (folder / "arguments.cuh").write_text(structs.header())
    (folder / "scalar.cuh").touch()

    search, prepare = programs.SETS[f"search{bits}"][""], programs.SETS["decode-odd"]["plain"]
    constants = prepare.constants | search.constants | {"LAUNCH_THREADS": search.threads, "__CUDA_ARCH__": arch}
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", *(f"-D{name}={value}" for name, value in constants.items())]
    harness = Path(__file__).with_name("cuda_on_cpu.cpp")
    subprocess.run(["g++", *flags, "-I", folder, harness, "-o", folder / "cuda.so"], check=True)
    return ctypes.CDLL(folder / "cuda.so"), bits


def decoded(library, weight, in_registers, first_row=0):
    """With the count of bad loads."""
    spec = weight.rows(slice(first_row, None)).spec
    out, grid = torch.zeros(spec.n + 1, spec.k, dtype=torch.int8), tiles.prepare(0, spec.k, [spec.n])
    job = arguments.Decoding(weight=operands.weight_sizes(spec), decoded=out.data_ptr(), blocks=grid.weight_blocks[0])
    operands.point_at(job.weight, weight, first_row)
    tensors = [t for t in (weight.codes, weight.group_scales, weight.codebook) if t is not None]
    spans = [address for t in tensors for address in (t.data_ptr(), t.data_ptr() + t.nbytes)]
    (ctypes.c_uint64 * len(spans)).in_dll(library, "allowed")[:] = spans
    (faults := ctypes.c_int.in_dll(library, "faults")).value = 0
    if in_registers:
        library.decode_in_registers(ctypes.byref(job))
    else:
        library.decode_to_scratch(ctypes.byref(job), 32 * grid.teams * grid.team_warps)
    assert not out[-1].any()
    return out[:-1], faults.value


@pytest.mark.parametrize("in_registers", [False, True])
@pytest.mark.parametrize("bits", [3, 4, 5, 6])
def test_every_code_under_every_scale(build, bits, in_registers):
    weight = every_code_under_every_scale(bits)
    for form in (weight, weight._replace(codebook=None)):
        got, faults = decoded(build[0], form, in_registers)
        assert not faults and torch.equal(got, eager.decode(form))


@pytest.mark.parametrize(("in_registers", "float_scales"), [(False, False), (False, True), (True, False)])
@pytest.mark.parametrize("bits", [3, 4, 5, 6])
def test_rows_of_any_width_are_read_aligned_and_within_the_weight(build, bits, in_registers, float_scales):
    for k, group_size in ((64, 16), (192, 48), (320, 64), (1600, 32)):
        weight = random_weight(KEY._replace(bits=bits, float_scales=float_scales), 12, k, group_size)
        got, faults = decoded(build[0], weight, in_registers, first_row=1)
        assert not faults and torch.equal(got, eager.decode(weight)[1:])


def test_a_misaligned_weight_would_be_noticed(build):
    weight = random_weight(KEY._replace(bits=5), 4, 64)
    shifted = torch.zeros(weight.codes.numel() + 4, dtype=torch.int8)[4:].view_as(weight.codes)
    assert decoded(build[0], weight._replace(codes=shifted), True)[1]


@pytest.mark.parametrize("dithered", [False, True])
def test_search(build, dithered):
    (library, bits), rotated = build, torch.randn(6, 1344)
    scales, dither = rotated.abs().amax(dim=1)[None] / 127, torch.rand_like(rotated) if dithered else None
    got, expected = Fit.empty(rotated, 1, 32, True), eager.fit_groups(rotated, scales, 32, True, dither, bits)
    tensors = {"rotated": rotated, "row_scales": scales, "dither": dither, **got._asdict()}
    addresses = {name: operands.address(tensor) for name, tensor in tensors.items()}
    library.search_rows(ctypes.byref(arguments.SearchArguments(**addresses, n=6, k=1344, group_size=32)))
    assert (got.group_scales == expected.group_scales).float().mean() > 0.99
    assert (got.codes == expected.codes).float().mean() > 0.99
