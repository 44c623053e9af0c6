"""A kernel that fails after it has begun to write: the right result or an error, and no harm to the next kernel."""

import pytest
import torch
from dispatch_support import KEY, REFERENCE, as_kernel
from support import DEVICE

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import Fusion, ranking, selftest, unfused
from comfy_w6a8.kernels.cuda import gemms
from comfy_w6a8.kernels.cuda.linear import is_one_slab
from comfy_w6a8.kernels.types import Call, LayerSpec, WeightSpec
from testbed.metrics import relative_error

pytestmark = pytest.mark.usefixtures("fresh_choices")

RESIDUAL = frozenset({"residual"})
ROWS = 72  # of the weight. The self-check has another number


def sound(x, layers, fusion):
    return unfused.add_residual(REFERENCE(x, layers, fusion), fusion)


def fails_half_way(x, layers, fusion):
    if layers[0].spec.weight.n != ROWS:
        return sound(x, layers, fusion)
    if fusion.in_place and fusion.residual is not None:
        fusion.residual[:, : ROWS // 2] += REFERENCE(x, layers, fusion)[:, : ROWS // 2]
    raise RuntimeError("the second launch failed")


def cannot_launch(x, layers, fusion):
    if layers[0].spec.weight.n != ROWS:
        return sound(x, layers, fusion)
    raise RuntimeError("too many resources requested for launch")


def add_a_layer(in_place):
    """Runs a layer with a residual, checks its result, and returns the name of the kernel."""
    weight, x = selftest.random_weight(KEY, ROWS, 256), torch.randn(5, 256, device=DEVICE).bfloat16()
    with kernels.use_backend("eager"):
        update = x.float() @ kernels.dequantize(weight).t()
    residual = (torch.randn_like(update) * update.std()).bfloat16()
    expected = residual + update
    kernels.calls.clear()
    got = kernels.linear(x, weight, None, Fusion(residual=residual, in_place=in_place))
    assert relative_error(got, expected) < 0.02
    (name,) = kernels.calls
    return name


@pytest.fixture
def first(backends, monkeypatch):
    """Puts one kernel before eager, whatever their times."""
    monkeypatch.setattr(ranking, "timed_costs", lambda *arguments: {})
    return lambda kernel: backends(first=kernel)


def test_a_half_written_residual_is_an_error_and_the_next_run_is_right(first):
    first(as_kernel(fails_half_way, fuses=RESIDUAL))
    with pytest.raises(RuntimeError, match=r"first failed \(the second launch failed\).*again.*eager"):
        add_a_layer(in_place=True)
    assert add_a_layer(in_place=True) == "eager"


@pytest.mark.parametrize(
    ("kernel", "in_place"),
    [
        (as_kernel(fails_half_way, fuses=RESIDUAL), False),
        (as_kernel(fails_half_way), True),  # torch adds its residual
        (as_kernel(cannot_launch, fuses=RESIDUAL, writes_once=lambda call: True), True),
    ],
)
def test_the_next_kernel_runs_where_the_residual_is_whole(first, kernel, in_place):
    first(kernel)
    assert add_a_layer(in_place) == "eager"


def test_also_after_a_kernel_that_does_not_compile(first):
    def bind(call):
        if call.n == ROWS:
            raise RuntimeError("no such build")
        return sound

    first(as_kernel(sound, fuses=RESIDUAL)._replace(bind=bind))
    assert add_a_layer(in_place=True) == "eager"


def spoils_its_input_and_fails(x, layers, fusion):
    x.zero_()
    raise RuntimeError("the second launch failed")


def always_writes_in_place(x, layers, fusion):
    return sound(x, layers, fusion._replace(in_place=True))


def never_writes_in_place(x, layers, fusion):
    return sound(x, layers, fusion._replace(in_place=False))


@pytest.mark.parametrize("faulty", [spoils_its_input_and_fails, always_writes_in_place, never_writes_in_place])
@pytest.mark.parametrize("order", [1, -1])
def test_the_self_check_rejects_a_kernel_that_writes_in_the_wrong_place_and_no_other(faulty, order):
    table = [("sound", as_kernel(sound, fuses=RESIDUAL)), ("faulty", as_kernel(faulty, fuses=RESIDUAL))]
    assert ranking.rejections(dict(table[::order]), KEY, None).keys() == {"faulty"}


def test_a_cuda_gemm_writes_once_unless_its_weight_is_decoded_slab_by_slab():
    def call(n):
        return Call(DEVICE, torch.bfloat16, (9, 8192), (LayerSpec(WeightSpec(n, 8192, 6, 16, 256, False), 0, False),))

    assert is_one_slab(gemms.Mma, call(4096)) and not is_one_slab(gemms.Mma, call(20480))
    assert is_one_slab(gemms.Dequant, call(20480))
