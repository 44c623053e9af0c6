"""Each pattern, in each way that models write it: the result is torch's, and torch is left nothing to do."""

import pytest
import torch
from support import DEVICE, needs_host
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

needs_host()

import comfy.ops
import comfy_kitchen as kitchen
from tracing_support import BATCH, TOKENS, WIDTH, Traced, noise, rope_table

from comfy_w6a8.nodes.patches import linear_input_act
from comfy_w6a8.nodes.patches.tracing import launches

pytestmark = pytest.mark.usefixtures("folders")
HEAD = 64


def inputs(dtype=torch.float32, vectors=(BATCH, 1)):
    """x, two tensors of row vectors, and a weight."""
    shapes = (BATCH, TOKENS, WIDTH), (*vectors, WIDTH), (*vectors, WIDTH), (WIDTH,)
    return [noise(*shape, dtype=dtype) for shape in shapes]


def layer_norm(x, *affine):
    return F.layer_norm(x, x.shape[-1:], *affine, eps=0.1)


def rms_norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, 0.1)


def written_out(x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1)


def plus_own_multiple(y, a):
    return torch.addcmul(y, y, a)


NORMS = {
    "LayerNorm": lambda x, a, b, w: layer_norm(x, w, -w),
    "RMSNorm": lambda x, a, b, w: rms_norm(x, w),
    "the default eps": lambda x, a, b, w: F.rms_norm(x, (WIDTH,)),
    "a weight and a bias after it": lambda x, a, b, w: layer_norm(x) * w + 2 * w,
    "written out": lambda x, a, b, w: w * written_out(x),
    "scale and shift": lambda x, a, b, w: layer_norm(x) * (1 + a) + b,
    "the other way round": lambda x, a, b, w: b + (a + 1.0) * rms_norm(x, w),
    "addcmul": lambda x, a, b, w: torch.addcmul(b, layer_norm(x), 1 + a),
    "addcmul of itself": lambda x, a, b, w: plus_own_multiple(rms_norm(x), a).add_(b),
    "in place": lambda x, a, b, w: layer_norm(x).mul_(1 + a).add_(b),
    "kitchen's LayerNorm": lambda x, a, b, w: kitchen.adaln(x, a, b, 0.1),
    "kitchen's RMSNorm": lambda x, a, b, w: kitchen.rms_adaln(x, a, b, 0.1),
    "through a view": lambda x, a, b, w: (layer_norm(x) * (1 + a)).flatten(0, 1).contiguous(),
}


@pytest.mark.parametrize("vectors", [(BATCH, 1), (1, 1), (BATCH, TOKENS), (1, TOKENS)], ids=str)
@pytest.mark.parametrize("norm", NORMS)
def test_a_norm_runs_in_the_next_layer(norm, vectors):
    work = Traced().work(lambda layers, *given: layers.q(NORMS[norm](*given)), inputs(vectors=vectors))
    ((_, fusion),) = work.layers
    assert fusion.act in ("layer_norm", "rms_norm") and set(work.torch) <= {"reshape"}  # which repeats the vectors


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, a, w: (1 + a) * rms_norm(x.float(), w.float() + 1).to(x.dtype),
        lambda x, a, w: (layer_norm(x.to(torch.float32)) * (1 + a.float())).type_as(x),
        lambda x, a, w: w * written_out(x.float()).to(dtype=x.dtype),
    ],
)
def test_a_norm_in_float32_reads_the_16_bit_tensor(norm):
    work = Traced().work(lambda layers, x, a, b, w: layers.q(norm(x, a, w)), inputs(torch.bfloat16))
    assert work.layers[0][1].act and not work.torch


def test_a_stream_in_float32_is_not_given_to_a_16_bit_layer():
    work = Traced().work(lambda layers, x, *_: layers.q(layer_norm(x.float() * 2).to(x.dtype)), inputs(torch.bfloat16))
    assert work.layers[0][1].act is None


def test_frames_have_their_own_vectors():
    def block(layers, x, scale, gate, w):
        x = x.view(BATCH, 3, 2, WIDTH)
        update = layers.q((layer_norm(x) * (1 + scale)).reshape(BATCH, -1, WIDTH))
        return torch.addcmul(x, gate, update.reshape(x.shape))

    assert not Traced().work(block, inputs(vectors=(BATCH, 3, 1))).torch


def test_the_vectors_of_frames_are_not_repeated_for_their_tokens():
    """The form of Wan 2.2."""

    def block(layers, x, scale, gate, w):
        def repeated(vectors):
            return torch.repeat_interleave(vectors, TOKENS // 3, dim=1)

        update = layers.q(torch.addcmul(repeated(gate), layer_norm(x), 1 + repeated(scale)))
        return torch.addcmul(x, update, repeated(gate))

    work = Traced().work(block, inputs(vectors=(BATCH, 3)))
    assert work.layers[0][1].scale.shape == (BATCH * 3, WIDTH) and not work.torch


def test_layers_that_share_an_input_run_together_though_each_is_read_before_the_next_is_called():
    def block(layers, x, *_):
        normed = layer_norm(x)
        return [layer(normed).sum(-1) for layer in (layers.q, layers.k, layers.v)]

    assert [count for count, _ in Traced().work(block, inputs()).layers] == [3]


def test_each_of_several_short_lived_inputs_is_shared():
    """Python gives a new tensor the id of one that has gone."""

    def pair(layers, x, index):
        return sum(layers[f"{name}{index}", WIDTH, WIDTH](x).sum() for name in "qk")

    work = Traced().work(lambda layers, x, *_: [pair(layers, x.tanh(), index) for index in range(8)], inputs())
    assert [count for count, _ in work.layers] == [2] * 8


def test_modulation_layers_share_the_silu_of_one_vector():
    work = Traced().work(lambda layers, x, a, *_: [layers.img(F.silu(a)), layers.txt(F.silu(a))], inputs())
    assert [(count, fusion.act) for count, fusion in work.layers] == [(2, "silu")]


def test_an_output_that_ran_with_others_can_be_viewed_as_one_that_ran_alone():
    Traced().check(lambda layers, x, *_: [layers.q(x).view(BATCH, -1), layers.k(x).view(-1)], inputs(), calls=3)


def halves(layers, x):
    return layers["both", WIDTH, 2 * WIDTH](x).chunk(2, dim=-1)


def swiglu_of(first, second):
    return F.silu(first) * second


def geglu_of(first, second):
    return first * F.gelu(second)


def named_activation(layers, x):
    linear_input_act.install()
    return comfy.ops.linear_input_act(layers.down, layers["both", WIDTH, 2 * WIDTH](x), "swiglu")


FEED_FORWARD = {
    "GELU": ("gelu_tanh", lambda layers, x: layers.down(F.dropout(F.gelu(layers.up(x), approximate="tanh"), 0))),
    "exact GELU": ("gelu", lambda layers, x: layers.down(F.gelu(layers.up(x)))),
    "SiLU": ("silu", lambda layers, x: layers.down(F.silu(layers.up(x)))),
    "SwiGLU": ("swiglu", lambda layers, x: layers.down(swiglu_of(layers.gate(x), layers.up(x)))),
    "up before gate": ("swiglu", lambda layers, x: layers.down(layers.up(x) * F.silu(layers.gate(x)))),
    "in place": ("swiglu", lambda layers, x: layers.down(F.silu(layers.gate(x), inplace=True).mul_(layers.up(x)))),
    "GEGLU": ("geglu", lambda layers, x: layers.down(geglu_of(layers.up(x), layers.gate(x)))),
    "linear_input_act": ("swiglu", named_activation),
    "SwiGLU of halves": ("swiglu", lambda layers, x: layers.down(swiglu_of(*halves(layers, x)))),
    "GEGLU of halves": ("geglu", lambda layers, x: layers.down(geglu_of(*halves(layers, x)))),
}


@pytest.mark.parametrize("name", FEED_FORWARD)
def test_an_activation_runs_in_the_next_layer(name):
    act, mix = FEED_FORWARD[name]
    work = Traced().work(lambda layers, x, *_: mix(layers, x), inputs())
    assert [fusion.act for _, fusion in work.layers] == [None, act] and not work.torch


@pytest.mark.parametrize("gating", [lambda x, gate: x * F.sigmoid(gate), lambda x, gate: torch.sigmoid(gate).mul_(x)])
def test_a_sigmoid_gate_on_attention_runs_in_the_next_layer(gating):
    work = Traced().work(lambda layers, x, *_: layers.out(gating(layers.v(x).tanh(), layers.gate(x))), inputs())
    assert [(count, fusion.act) for count, fusion in work.layers] == [(2, None), (1, "sigmoid_gate")]
    assert work.torch == ["tanh"]


def test_halves_in_the_other_order_are_left_to_torch():
    work = Traced().work(lambda layers, x, *_: layers.down(swiglu_of(*halves(layers, x)[::-1])), inputs())
    assert work.torch == ["silu", "mul"]


def test_attention_and_an_activation_are_joined_in_the_layer():
    def block(layers, x, *_):
        attended, mlp = x, halves(layers, x)[1]
        return layers["out", 2 * WIDTH, WIDTH](torch.cat((attended, F.gelu(mlp, approximate="tanh")), 2))

    work = Traced().work(block, inputs())
    assert work.layers[1][1].prefix is not None and not work.torch


RESIDUALS = {
    "plain": lambda x, y, gate: x + y,
    "gated": lambda x, y, gate: gate * y + x,
    "addcmul": lambda x, y, gate: torch.addcmul(x, y, gate),
    "over the stream": lambda x, y, gate: x.add_(y * gate),
    "addcmul over the stream": lambda x, y, gate: x.addcmul_(gate, y),
    "over a slice of all tokens": lambda x, y, gate: x[:, 0:].addcmul_(y[:, 0:], gate),
    "over the update": lambda x, y, gate: y.mul_(gate).add_(x),
    "out": lambda x, y, gate: torch.add(x, y, out=x),
    "a weight for a gate": lambda x, y, gate: x + y * gate[0, 0],
}


@pytest.mark.parametrize("name", RESIDUALS)
def test_a_residual_runs_in_the_layer_before_it(name):
    def block(layers, x, gate, *_):
        return RESIDUALS[name](x, FEED_FORWARD["SwiGLU"][1](layers, layer_norm(x)), gate)

    work = Traced().work(block, inputs())
    assert len(work.layers) == 2 and work.layers[1][1].residual is not None and not work.torch


def test_a_normed_update_is_added_in_one_kernel():
    work = Traced().work(lambda layers, x, gate, b, w: x + gate.tanh() * rms_norm(layers.out(x), w), inputs())
    assert work.row_kernels == ["norm_residual"] and not work.torch


@pytest.mark.parametrize("name", [*RESIDUALS, "none"])
def test_a_large_feed_forward_part_runs_in_slices(name, monkeypatch):
    monkeypatch.setattr(launches, "token_slices", lambda rows, *_: [slice(0, 5), slice(5, 9), slice(9, rows)])

    def block(layers, x, gate, shift, w):
        update = FEED_FORWARD["SwiGLU"][1](layers, layer_norm(x) * (1 + gate) + shift[:1])
        return update if name == "none" else RESIDUALS[name](x, update, gate)

    assert [count for count, _ in Traced().work(block, inputs()).layers] == [2, 1] * 3


def heads(x):
    return x.unflatten(-1, (-1, HEAD))


def heads_first(x):
    return heads(x).transpose(1, 2)


def two_streams(q, k, w, table):
    q, k = (torch.cat([rms_norm(heads_first(part), w) for part in x.split([2, 4], 1)], dim=2) for x in (q, k))
    return kitchen.apply_rope(q, k, table.transpose(1, 2))


def two_streams_by_token(q, k, w, table):
    q, k = (torch.cat([rms_norm(heads(part), w) for part in x.split([2, 4], 1)], dim=1) for x in (q, k))
    return kitchen.apply_rope(q.transpose(1, 2), k.permute(0, 2, 1, 3), table.transpose(1, 2))


def in_place(q, k, w, table):
    return kitchen.rms_rope_split_half_(heads(q), heads(k), table[:, :, :, :16], w, -w, 0.1, HEAD // 2)


ROPES = {
    "heads first": lambda q, k, w, t: kitchen.apply_rope(
        rms_norm(heads_first(q), w), rms_norm(heads_first(k), -w), t.transpose(1, 2)
    ),
    "transposed after the norm": lambda q, k, w, t: kitchen.apply_rope1(
        rms_norm(heads(q), w).transpose(1, 2), t.transpose(1, 2)
    ),
    "a norm over all heads": lambda q, k, w, t: kitchen.apply_rope1(heads(rms_norm(q, w.repeat(2))), t),
    "split halves": lambda q, k, w, t: kitchen.apply_rope_split_half(rms_norm(heads(q), w), rms_norm(heads(k), w), t),
    "fewer heads for k": lambda q, k, w, t: kitchen.apply_rope(
        rms_norm(heads(q[..., :HEAD]), w), rms_norm(heads(k), w), t
    ),
    "two streams": two_streams,
    "two streams, transposed when joined": two_streams_by_token,
    "heads copied before the norm": lambda q, k, w, t: kitchen.apply_rope1(
        rms_norm(heads_first(q).contiguous(), w), t.transpose(1, 2)
    ),
    "kitchen's kernel for both": lambda q, k, w, t: kitchen.rms_rope(heads(q), heads(k), t, w, None, 0.1),
    "that for one tensor": lambda q, k, w, t: kitchen.rms_rope1(heads_first(q), t.transpose(1, 2), w, 0.1),
    "that in place, on half of each head": in_place,
}


@pytest.mark.parametrize("name", ROPES)
def test_a_qk_norm_runs_with_its_rope(name):
    given = [noise(BATCH, TOKENS, WIDTH), noise(BATCH, TOKENS, WIDTH), noise(HEAD), rope_table()]
    work = Traced().work(lambda layers, *given: ROPES[name](*given), given)
    assert work.row_kernels == ["qk_rope"] * (2 if name.startswith("two streams") else 1) and not work.torch


@pytest.mark.parametrize("norm", [rms_norm, layer_norm])
def test_a_norm_of_heads_without_rope_reads_them_where_they_lie(norm):
    work = Traced().work(lambda layers, x, *_: norm(heads(x[..., :HEAD])).amax(dim=-1), inputs())
    assert work.row_kernels == ["head_norm"] and not work.torch


def test_queries_that_only_their_norm_reads_are_rotated_where_their_layer_put_them():
    def block(layers, x, w, table):
        q, k = (kitchen.apply_rope1(heads(rms_norm(layer(x), w)), table) for layer in (layers.q, layers.k))
        memories.append({part.untyped_storage().data_ptr() for part in (q, k)})
        return q, k

    memories = []
    Traced().check(block, [noise(BATCH, TOKENS, WIDTH), noise(WIDTH), rope_table()])
    assert len(memories[-1]) == 1


COPIES = {
    "cat": lambda x: torch.cat([heads_first(x), heads_first(x)[:, :, :2]], dim=2),
    "contiguous": lambda x: heads_first(x).contiguous(),
    "repeat": lambda x: heads(x).unsqueeze(3).repeat(1, 1, 1, 3, 1),
    "repeat_interleave": lambda x: heads_first(x).repeat_interleave(3, dim=1),
}


@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize("name", COPIES)
def test_a_copy_of_heads_keeps_every_bit_and_moves_wide_words_where_it_can(name, start):
    bits = torch.randint(-(2**15), 2**15, (BATCH, TOKENS, WIDTH + 8), dtype=torch.int16, device=DEVICE)  # NaNs too
    x, traced, moved = bits.view(torch.bfloat16)[..., start : start + WIDTH], Traced(), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            moved.add((result := function(*args, **kwargs or {})).dtype)
            return result

    expected = COPIES[name](x)
    for _ in range(3):
        with Watch():
            got = traced.tracer.run(lambda: COPIES[name](x), "kind", {}).result
        assert got.stride() == expected.stride() and torch.equal(got.view(torch.int16), expected.view(torch.int16))
    assert any(dtype.itemsize >= 8 for dtype in moved) == (not start)


def spanned_block(layers, x, scale, gate, w, table, prefix):
    """The form of Qwen-Image 2.1 and FLUX.3: kitchen's norm, redone for the first tokens, and a residual by spans."""

    def normed():
        result = kitchen.adaln(x, scale, gate, 0.1)
        if prefix:
            result[:, :prefix] = kitchen.adaln(x[:, :prefix], -scale, gate, 0.1)
        return result

    def add(update):
        x[:, prefix:].addcmul_(update[:, prefix:], gate)
        if prefix:
            x[:, :prefix].addcmul_(update[:, :prefix], scale)

    def attend(tokens):
        q, k, v = (heads(layer(tokens)) for layer in (layers.q, layers.k, layers.v))
        q, k = kitchen.rms_rope(q, k, table, w[:HEAD], w[HEAD:], 0.1)
        attended = F.scaled_dot_product_attention(*(part.transpose(1, 2) for part in (q, k, v)))
        return layers.out(attended.transpose(1, 2).flatten(2))

    add(attend(normed()))
    add(named_activation(layers, normed()))
    return x


@pytest.mark.parametrize("prefix", [0, 2])
def test_a_block_that_modulates_spans_of_tokens(prefix):
    work = Traced().work(lambda *given: spanned_block(*given, prefix), [*inputs(), rope_table()])
    assert [count for count, _ in work.layers] == [3, 1, 1, 1] and work.row_kernels == ["qk_rope"]
    assert work.layers[3][1].act == "swiglu"
    assert ("adaln" in work.torch) == ("addcmul_" in work.torch) == bool(prefix)


def test_a_block_that_modulates_runs_of_tokens_in_place():
    """The form of MiniMax-H3."""

    def block(layers, x, scale, gate, w):
        x, runs = x[0], [(0, 2, 1), (2, TOKENS, torch.tensor([0, 1, 1, 0]))]
        normed = rms_norm(x, w)
        for start, stop, row in runs:
            normed[start:stop].mul_(1 + scale[row, 0]).add_(gate[row, 0])
        update = named_activation(layers, normed)
        for start, stop, row in runs:
            x[start:stop].addcmul_(update[start:stop], gate[row, 0])
        return x

    assert [fusion.act for _, fusion in Traced().work(block, inputs()).layers] == [None, "swiglu"]
