"""A fused block is ComfyUI's block: each family against a stock model, without the layers' rounding."""

import pytest
import torch
from support import needs_host

from testbed.metrics import relative_error

needs_host()

from parity_support import FLOAT32_TOLERANCE, VARIANTS, Pair, pair_of

from comfy_w6a8.kernels import dispatch, unfused

pytestmark = pytest.mark.usefixtures("folders")


@pytest.fixture(scope="module", params=VARIANTS)
def name(request):
    """Tests are run variant by variant, so that each one's weights are made once."""
    return request.param


def fused_models(pair, dtype):
    """As it is by default, and traced where that is another."""
    yield (model := pair.ours(dtype))
    if model.model.w6a8_ledger.written:
        yield pair.ours(dtype, off="written_blocks")


def assert_as_stock(pair, passes):
    stock = pair.stock(torch.float32)
    expected = [pair.run(stock, **how) for how in passes]
    for model in fused_models(pair, torch.float32):
        for how, result in zip(passes, expected, strict=True):
            assert relative_error(pair.run_fused(model, **how), result) < FLOAT32_TOLERANCE, how


def assert_as_exact_as_stock(pair, dtype):
    """In 16 bits the two round at other places. So both are measured against float32."""
    exact = pair.run(pair.stock(torch.float32))
    stock_error = relative_error(pair.run(pair.stock(dtype)), exact)
    assert 0 < stock_error < 10 * torch.finfo(dtype).eps
    for model in fused_models(pair, dtype):
        assert relative_error(pair.run_fused(model), exact) < 1.5 * stock_error


def test_in_float32(name):
    assert_as_stock(pair_of(name), [{"plain": True}, {}, {"resident": 0}])


def test_with_fusing_switched_off(name):
    pair = pair_of(name)
    got, expected = pair.run(pair.ours(torch.float32, off="fused_blocks")), pair.run(pair.stock(torch.float32))
    assert relative_error(got, expected) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_in_16_bits(name, dtype):
    assert_as_exact_as_stock(pair_of(name), dtype)


def test_attention_is_asked_for_the_same_precision_and_its_results_are_left_alone(name):
    pair, calls = pair_of(name), []

    def override(function, *args, **kwargs):
        result = function(*args, **kwargs)  # another node may keep this for its next step
        calls.append((kwargs.get("attn_precision"), kwargs.get("low_precision_attention", True), result))
        return result

    pair.run(pair.stock(torch.float32), optimized_attention_override=override)
    expected, calls = calls, []
    pair.run_fused(pair.ours(torch.float32), optimized_attention_override=override)
    assert expected and [call[:2] for call in calls] == [call[:2] for call in expected]
    for (*_, got), (*_, result) in zip(calls, expected, strict=True):
        assert relative_error(got, result) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("variant", ["flux2", "qwen_edit", "z_image", "wan_22", "ltx_av_gated", "minimax_h3", "sdxl"])
def test_with_dense_layers_among_the_packed_ones(variant):
    some = r"\.0\..*(\.k|_k|k_proj|qkv|qkv_proj|w3|linear2|fc2|\.2)\b|\.1\..*(\.o|out\.0|proj|w2|linear1|fc1)\b"
    assert_as_stock(Pair(variant, keep=some), [{}])


@pytest.mark.parametrize("switch", ["run_vx", "run_ax", "a2v_cross_attn", "v2a_cross_attn"])
def test_ltx_with_a_part_switched_off(switch):
    assert_as_stock(pair_of("ltx_av"), [{switch: False}])


@pytest.mark.parametrize("variant", ["ltx_modulated_text", "ltx_av"])
def test_streams_so_faint_that_the_eps_of_a_norm_without_a_module_shows(variant):
    assert_as_stock(Pair(variant, [(r"patchify_proj|^transformer_blocks.*(to_out|net\.2)", 1e-3)]), [{}])


# Queries, keys, values and the streams reach thousands, whose squares and sums FP16 cannot hold.
LARGE = {
    "flux1": r"attn\.qkv|mlp\.2|linear2",
    "flux2": r"attn\.qkv|mlp\.2|linear2",
    "qwen_edit": r"\.to_[qkv]\.|add_[qkv]_proj|net\.2",
    "z_image": r"\.qkv|\.w2|norm2",
    "wan_i2v": r"attn\.[qkv](_img)?\.|ffn\.2",
    "ltx_av_gated": r"^transformer_blocks.*(attn1\.to_[qkv]|net\.2)",
    "minimax_h3": r"^blocks.*(qkv_proj|fc2)",
    "sdxl": r"\.to_v|net\.2",
    "krea2": r"^blocks.*attn\.w[qk]",
    "ideogram4": r"\.qkv|\.w2",
}


@pytest.mark.parametrize("variant", LARGE)
def test_near_the_limit_of_fp16(variant):
    assert_as_exact_as_stock(Pair(variant, [(LARGE[variant], 1000)]), torch.float16)


# Each place where ComfyUI clamps. None is in a model's first block, which is the one that the pack itself tries.
OVERFLOWS = {
    "SwiGLU": ("z_image", r"^layers\.1\.feed_forward\.w[13]", 200),
    "SwiGLU of the text": ("z_image", r"^context_refiner\.1\.feed_forward\.w[13]", 200),
    "feed-forward part": ("z_image", r"^layers\.1\.feed_forward\.w2", 5e4),
    "attention": ("z_image", r"^layers\.1\.attention\.out", 1e5),
    "attention of the text": ("z_image", r"^context_refiner\.1\.attention\.out", 1e5),
    "double block": ("flux1", r"^double_blocks\.1\.txt_mlp\.2\.bias", 3e5),
    "single block": ("flux1", r"^single_blocks\.1\.linear2\.bias", 3e5),
}


@pytest.mark.parametrize("place", OVERFLOWS)
def test_past_the_limit_of_fp16(place):
    variant, pattern, gain = OVERFLOWS[place]
    gains = [(pattern, gain)]
    if "SwiGLU" in place:  # or the next layer would overflow too
        gains.append((pattern.replace("w[13]", "w2"), 0.01))
    pair = Pair(variant, gains)
    expected = pair.run(pair.stock(torch.float16))
    clamped_away = relative_error(expected, pair.run(pair.stock(torch.float32)))
    for model in fused_models(pair, torch.float16):
        assert relative_error(pair.run_fused(model), expected) < min(0.01, clamped_away / 3)


def changed_fusions(field, change):
    """Of every layer whose kernel is given that field."""

    def plant(monkeypatch):
        bind = unfused.bind

        def changed(fusion):
            return fusion if getattr(fusion, field) is None else change(fusion)

        def faulty(kernel, call):
            return lambda x, layers, fusion: bind(kernel, call)(x, layers, changed(fusion))

        monkeypatch.setattr(unfused, "bind", faulty)

    return plant


def without_rope(monkeypatch):
    run = dispatch.run

    def faulty(operation, key, *arguments):
        return run(operation, key, *((*arguments[:-1], None) if operation == "qk_rope" else arguments))

    monkeypatch.setattr(dispatch, "run", faulty)


def with_the_other_gelu(monkeypatch):
    activate = unfused.activate

    def faulty(x, fusion):
        return torch.nn.functional.gelu(x) if fusion.act == "gelu_tanh" else activate(x, fusion)

    monkeypatch.setattr(unfused, "activate", faulty)


FAULTS = {
    "shift": changed_fusions("shift", lambda fusion: fusion._replace(shift=fusion.shift * 0.99)),
    "scale": changed_fusions("scale", lambda fusion: fusion._replace(scale=fusion.scale * 0.99)),
    "gate": changed_fusions("residual_scale", lambda f: f._replace(residual_scale=f.residual_scale * 0.99)),
    "eps": changed_fusions("scale", lambda fusion: fusion._replace(eps=fusion.eps * 0.9)),
    "activation": with_the_other_gelu,
    "RoPE": without_rope,
}


@pytest.mark.parametrize("off", ["", "written_blocks"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_kernels_fails_the_comparison(fault, off, monkeypatch):
    pair = pair_of("wan")
    expected, model = pair.run(pair.stock(torch.float32)), pair.ours(torch.float32, off)
    assert relative_error(pair.run_fused(model), expected) < FLOAT32_TOLERANCE
    FAULTS[fault](monkeypatch)
    assert relative_error(pair.run_fused(model), expected) > FLOAT32_TOLERANCE


def test_a_fault_that_makes_the_pack_give_a_block_back_fails_it_too(monkeypatch):
    changed_fusions("residual_scale", lambda f: f._replace(residual_scale=-f.residual_scale))(monkeypatch)
    with pytest.raises(AssertionError, match="differs from ComfyUI"):
        assert_as_stock(pair_of("wan"), [{}])
