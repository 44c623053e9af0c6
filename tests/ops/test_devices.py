"""Calibrated quantizing on devices that lack an operation. The CPU stands in for them, with that operation refused."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from comfy_w6a8.kernels import gptq
from comfy_w6a8.ops.calibration import stats_file
from comfy_w6a8.ops.formats import INT8, W4A8, W6A8
from comfy_w6a8.ops.quantize import hessian
from comfy_w6a8.ops.quantize.encoding import Task

CPU = torch.device("cpu")
FORMATS = [W6A8(16, 256), W4A8(16, 256), INT8(0, 256)]


def recorded():
    inputs = torch.randn(600, 256) @ torch.randn(256, 256) * torch.randn(256).exp()
    return (inputs.T @ inputs / len(inputs))[None]


def encoded(weight, chosen, blocks):
    tensors, _ = chosen.encode(weight, Task("layer", "fast", CPU, hessian=blocks))
    return tensors["weight"]


class OnZluda(torch.Tensor):
    is_cuda = True

    def cpu(self):
        return self.as_subclass(torch.Tensor)

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.linalg.solve_triangular:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasStrsm`")
        return super().__torch_function__(function, types, args, kwargs)


def test_zluda_solves_its_triangular_systems_on_the_cpu(monkeypatch):
    blocks = recorded()
    with pytest.raises(RuntimeError, match="cublasStrsm"):  # as an NVIDIA card would be treated
        hessian.gptq_feedback(blocks.as_subclass(OnZluda), 256)
    monkeypatch.setattr(gptq, "is_zluda", lambda device: True)
    got = hessian.gptq_feedback(blocks.as_subclass(OnZluda), 256)
    assert all(map(torch.equal, got, hessian.gptq_feedback(blocks, 256)))


class OnApple(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if "index_copy" in operation.name():
            raise NotImplementedError(f"The operator '{operation.name()}' is not implemented for the MPS device")
        return operation(*args, **(kwargs or {}))


@pytest.mark.parametrize("chosen", FORMATS, ids=lambda chosen: chosen.name)
def test_calibrating_and_quantizing_need_no_index_copy(chosen, tmp_path):
    weight, blocks, path = torch.randn(32, 256), recorded(), tmp_path / "statistics.safetensors"
    with OnApple():
        for _ in range(2):
            stats_file.add_run(path, {"layer": weight.shape}, {}, {"layer": blocks * 600}, {"layer": 600})
        stored = stats_file.Statistics(path).hessian("layer", CPU)
        assert not torch.equal(encoded(weight, chosen, stored), encoded(weight, chosen, None))
    assert (stored - blocks).norm() < 1e-3 * blocks.norm()


@pytest.mark.parametrize("chosen", FORMATS, ids=lambda chosen: chosen.name)
def test_calibrated_quantizing_shrinks_its_pieces_when_an_apple_gpu_is_full(chosen, monkeypatch, warnings_said):
    weight, blocks, round_rows = torch.randn(32, 256), recorded(), gptq.round_rows
    expected = encoded(weight, chosen, blocks)

    def cramped(scaled, *arguments):
        if len(scaled) > 16:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 18.01 GB)")
        return round_rows(scaled, *arguments)

    monkeypatch.setattr(gptq, "round_rows", cramped)
    assert (encoded(weight, chosen, blocks) != expected).float().mean() < 0.01
    assert ["smaller pieces" in warning for warning in warnings_said()] == [True]
