"""Plain functions of tensors and packed layers, run under the tracer and without it."""

from dataclasses import dataclass, field
from functools import cache

import pytest
import torch
from parity_support import FLOAT32_TOLERANCE, without_rounding
from support import DEVICE
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from comfy_w6a8.kernels import Packed, dispatch
from comfy_w6a8.nodes.layers.linear import W6A8Linear
from comfy_w6a8.nodes.patches.tracing.tracer import Tracer
from comfy_w6a8.ops.tensor import layout
from testbed.metrics import relative_error

WIDTH, BATCH, TOKENS = 128, 2, 6


def noise(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def packed_layer(k=WIDTH, n=WIDTH, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(-127, 128, (n, k), dtype=torch.int8, generator=generator)
    weight = Packed.of_int8(codes, torch.full((n,), k**-0.5 / 73), 64)
    return W6A8Linear(layout.wrap(weight, torch.float32), 0.1 * torch.randn(n, generator=generator)).to(DEVICE)


class Layers:
    """`layers.q` is square. `layers["up", k, n]` has that shape."""

    def __init__(self):
        self.names = {}
        self._made = cache(self._make)

    def _make(self, name, k, n):
        layer = packed_layer(k, n, seed=len(self.names))
        self.names[layer] = name
        return layer

    def __getitem__(self, spec):
        return self._made(*spec)

    def __getattr__(self, name):
        return self._made(name, WIDTH, WIDTH)


@dataclass
class Work:
    """What one call gave the kernels, and what it left to torch."""

    layers: list = field(default_factory=list)  # for each launch: the count of its layers, and its fusion
    row_kernels: list = field(default_factory=list)
    torch: list = field(default_factory=list)  # operations that gave a tensor with a value for every token


class _Watch(TorchDispatchMode):
    def __init__(self, work):
        super().__init__()
        self.work, self.is_on = work, True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        given = {t.untyped_storage().data_ptr() for t in tree_leaves(args) if type(t) is torch.Tensor}
        made = [t for t in tree_leaves(result) if type(t) is torch.Tensor and t.numel() >= TOKENS * WIDTH]
        is_new = any(t.untyped_storage().data_ptr() not in given for t in made)
        name = function.__name__.partition(".")[0]
        if self.is_on and "empty" not in name and (is_new or (made and function._schema.is_mutable)):
            self.work.torch.append(name)
        return result

    def around(self, kernel, note):
        def watched(*arguments):
            note(*arguments)
            self.is_on = False
            try:
                return kernel(*arguments)
            finally:
                self.is_on = True

        return watched


class Traced:
    """Calls of one kind of block, whatever code each is given."""

    def __init__(self):
        self.layers, self.tracer = Layers(), Tracer()

    def run(self, code, inputs):
        """The results, and the inputs as the code left them."""
        copies = [tensor.clone() for tensor in inputs]
        self.outcome = self.tracer.run(lambda: code(self.layers, *copies), "kind", self.layers.names)
        return tree_leaves((self.outcome.result, copies))

    def check(self, code, inputs, calls=2, tolerance=FLOAT32_TOLERANCE):
        with without_rounding():
            copies = [tensor.clone() for tensor in inputs]
            expected = tree_leaves((code(self.layers, *copies), copies))
            for _ in range(calls):
                for got, wanted in zip(self.run(code, inputs), expected, strict=True):
                    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
                    assert relative_error(got, wanted) < tolerance
                assert not self.outcome.failure

    def work(self, code, inputs):
        """Of a call after those that `check` makes."""
        self.check(code, inputs, tolerance=FLOAT32_TOLERANCE if inputs[0].dtype is torch.float32 else 0.02)
        copies, watch = [tensor.clone() for tensor in inputs], _Watch(work := Work())
        with without_rounding(), pytest.MonkeyPatch.context() as patch:
            linear = watch.around(dispatch.linear, lambda x, layers, f, _: work.layers.append((len(layers), f)))
            patch.setattr(dispatch, "linear", linear)
            patch.setattr(dispatch, "run", watch.around(dispatch.run, lambda name, *_: work.row_kernels.append(name)))
            with watch:
                self.tracer.run(lambda: code(self.layers, *copies), "kind", self.layers.names)
        return work


def rope_table(tokens=TOKENS, pairs=32):
    """[1, tokens, 1, pairs, 2, 2]"""
    angles = 3 * noise(1, tokens, 1, pairs)
    return torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
