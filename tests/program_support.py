"""Random programs that a block might be, with views and writes in place."""

import torch
from hypothesis import strategies as st
from torch.nn import functional as F
from tracing_support import BATCH, TOKENS, WIDTH, noise


def inputs(tokens=TOKENS):
    return [noise(BATCH, tokens, WIDTH), noise(BATCH, tokens, WIDTH), 0.5 * noise(BATCH, 1, WIDTH), noise(WIDTH)]


def norm(x, weight=None):
    return F.rms_norm(x, (WIDTH,), weight, 0.1)


def assign(a, b):
    a[:, :2] = b[:, 2:4].clone()
    return a


# Each takes the layers, two streams, a tensor of row vectors and a weight. It gives a stream.
STEPS = [
    lambda layers, a, b, v, w: layers.q(a),
    lambda layers, a, b, v, w: layers.k(a),
    lambda layers, a, b, v, w: layers.down(F.silu(layers.gate(a)) * layers.up(a)),
    lambda layers, a, b, v, w: norm(a, w),
    lambda layers, a, b, v, w: F.layer_norm(a, (WIDTH,), eps=0.1),
    lambda layers, a, b, v, w: a * torch.rsqrt(b.pow(2).mean(-1, keepdim=True) + 0.1),
    lambda layers, a, b, v, w: a * (1 + v),
    lambda layers, a, b, v, w: a.mul_(1 + v),
    lambda layers, a, b, v, w: a * v,
    lambda layers, a, b, v, w: a.mul_(w),
    lambda layers, a, b, v, w: a + v,
    lambda layers, a, b, v, w: a.add_(v),
    lambda layers, a, b, v, w: 1 + a,
    lambda layers, a, b, v, w: a + b,
    lambda layers, a, b, v, w: a * b,
    lambda layers, a, b, v, w: a.add_(b),
    lambda layers, a, b, v, w: a.mul_(b),
    lambda layers, a, b, v, w: a.addcmul_(b, v),
    lambda layers, a, b, v, w: torch.addcmul(a, b, 1 + v),
    lambda layers, a, b, v, w: torch.add(b, b, out=a),
    lambda layers, a, b, v, w: F.silu(a),
    lambda layers, a, b, v, w: F.silu(a, inplace=True),
    lambda layers, a, b, v, w: F.gelu(a, approximate="tanh"),
    lambda layers, a, b, v, w: F.gelu(a),
    lambda layers, a, b, v, w: a.sigmoid(),
    lambda layers, a, b, v, w: layers.k(a * F.sigmoid(b)),
    lambda layers, a, b, v, w: a.transpose(0, 1).contiguous().transpose(0, 1),
    lambda layers, a, b, v, w: torch.cat([a, b], 2)[..., WIDTH:].contiguous(),
    lambda layers, a, b, v, w: torch.cat([a[:, :2], b[:, 2:]], 1),
    lambda layers, a, b, v, w: a[:, :3].repeat_interleave(2, dim=1),
    lambda layers, a, b, v, w: a[:, :2].repeat(1, 3, 1),
    lambda layers, a, b, v, w: torch.addcmul(a, layers.q(norm(a) * (1 + b)), b),
    lambda layers, a, b, v, w: a.view(BATCH, -1, WIDTH),
    lambda layers, a, b, v, w: a[:, 0:],
    lambda layers, a, b, v, w: a.transpose(0, 1).transpose(0, 1),
    lambda layers, a, b, v, w: a.flatten(1).unflatten(1, (-1, WIDTH)).flip(0)[:, :1].expand_as(a) + b,
    lambda layers, a, b, v, w: a.tanh(),
    lambda layers, a, b, v, w: a.clamp_(-1, 1),
    lambda layers, a, b, v, w: assign(a, b),
    lambda layers, a, b, v, w: (v.mul_(0.5), w.neg_(), a)[2],
]
# A step, how far back its two streams were made, and whether the code lets go of the first of them.
_BACK = st.sampled_from([0, 0, 0, 0, 1, 1, 2, 3])
PROGRAMS = st.lists(st.tuples(st.sampled_from(range(len(STEPS))), _BACK, _BACK, st.booleans()), max_size=9)


def code_of(program, results):
    def code(layers, x, y, v, w):
        streams = [x, y]
        for step, first, second, lets_go in program:
            first, second = (-1 - back % len(streams) for back in (first, second))
            streams.append(STEPS[step](layers, streams[first], streams[second], v, w))
            if lets_go:
                del streams[first - 1]
        return streams[-results:]

    return code


def overflows(code, layers):
    """As a stream does that is squared again and again."""
    given = inputs()
    return not all(tensor.norm().isfinite() for tensor in (*code(layers, *given), *given))
