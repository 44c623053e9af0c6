import pytest
import torch
from support import DEVICE
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from comfy_w6a8 import kernels
from comfy_w6a8.ops import quantize_weight
from comfy_w6a8.ops.tensor import layout
from testbed.metrics import relative_error


@pytest.fixture
def dense():
    return torch.randn(96, 512, device=DEVICE)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad, torch.enable_grad])
@pytest.mark.parametrize("shape", [(512,), (5, 512), (2, 5, 512)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_torch_functions_reach_the_kernels(dense, mode, shape, has_bias, warnings_said):
    with mode():
        x, bias = torch.randn(shape, device=DEVICE), torch.randn(96, device=DEVICE) * 20 if has_bias else None
        weight, before = quantize_weight(dense), kernels.calls.total()
        assert relative_error(functional.linear(x, weight, bias), functional.linear(x, dense, bias)) < 0.03
        assert relative_error(x @ weight.t(), x @ dense.t()) < 0.03
    assert kernels.calls.total() == before + 2
    assert not any("dequantized" in warning for warning in warnings_said())


def test_other_uses_dequantize_and_say_so_once(dense, warnings_said):
    weight, x = quantize_weight(dense), torch.randn(5, 96, device=DEVICE)
    for _ in range(2):
        assert relative_error(torch.mm(x, weight), x @ dense) < 0.03
    assert sum("dequantized" in warning for warning in warnings_said()) == 1


def test_requantizing_keeps_bits_group_size_and_rotation():
    dense = torch.randn(64, 640)
    again = quantize_weight(dense, 32).requantize_from_float(dense, scale="recalculate", stochastic_rounding=7)
    assert layout.is_own(again)
    assert layout.unwrap(again)[3:6] == (32, 64, 6)
    assert relative_error(again.dequantize(), dense) < 0.04


def test_the_custom_op_passes_torchs_own_checks(dense):
    arguments = (
        torch.randn(2, 3, 512, device=DEVICE),
        *layout.unwrap(quantize_weight(dense)),
        *[None] * 5,
    )
    assert set(torch.library.opcheck(torch.ops.comfy_w6a8.linear, arguments).values()) == {"SUCCESS"}


def test_fused_input_activation_and_residual(dense):
    weight, x = quantize_weight(dense), torch.randn(2, 3, 1024, device=DEVICE)
    residual, scale = torch.randn(2, 3, 96, device=DEVICE) * 10, torch.randn(96, device=DEVICE)
    got = layout.W6A8Layout.linear_input_act(weight, x, None, "swiglu", None, 0.0, residual, scale)
    assert relative_error(got, residual + scale * ((functional.silu(x[..., :512]) * x[..., 512:]) @ dense.t())) < 0.03
    assert layout.W6A8Layout.linear_input_act(weight, x, None, "situ") is NotImplemented
    assert (
        layout.W6A8Layout.linear_input_act(weight, x, None, "swiglu", None, 0.0, residual, residual) is NotImplemented
    )


def test_a_wrong_width_is_refused(dense):
    with pytest.raises(ValueError, match=r"\(3, 256\) does not fit"):
        kernels.linear(torch.randn(3, 256, device=DEVICE), layout.unwrap(quantize_weight(dense)))


class WithoutInt8OrFloat8(TorchDispatchMode):
    """Refuses what an Apple GPU refuses."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        dtypes = {t.dtype for t in (*args, out) if isinstance(t, torch.Tensor)}
        assert func != torch.ops.aten._int_mm.default and not dtypes & {torch.float8_e4m3fn, torch.float64}, func
        return out


def test_eager_needs_no_int_mm_and_no_float8(unforced):
    dense, x = torch.randn(64, 256), torch.randn(40, 256)
    quantize_weight(dense)  # the table of scales is made once, on the CPU
    with WithoutInt8OrFloat8():
        packed = layout.unwrap(quantize_weight(dense, effort="best"))
        out = kernels.linear(x, packed)
    assert packed.group_scales.dtype == torch.uint8
    assert relative_error(out, x @ dense.t()) < 0.03
