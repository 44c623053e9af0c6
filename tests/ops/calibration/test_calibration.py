"""GPTQ, the recorder and the calibration file, without ComfyUI."""

import json

import pytest
import torch
from comfy_kitchen.tensor import AsymW4A8Int8Layout
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from support import DEVICE, convert, header_of, needs_gpu, save, toy_model

from comfy_w6a8 import kernels
from comfy_w6a8.kernels import codec, gptq
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.calibration import stats_file
from comfy_w6a8.ops.calibration.recorder import ROWS_A_CALL, Recorder
from comfy_w6a8.ops.formats import INT8, W4A8, W6A8
from comfy_w6a8.ops.layer_names import match_layers
from comfy_w6a8.ops.quantize import hessian
from comfy_w6a8.ops.quantize.encoding import Task
from testbed.metrics import relative_error

CPU = torch.device("cpu")
KINDS = [(W6A8, 16), (W6A8, 32), (W6A8, 64), (W4A8, 16), (INT8, 0)]


def inputs(rows, k, seed=0):
    """Channels of very different sizes, some of which move together."""
    fixed, fresh = torch.Generator().manual_seed(k), torch.Generator().manual_seed(seed)
    sizes, shared = torch.randn(k, generator=fixed).exp(), torch.randn(8, k, generator=fixed)
    return (torch.randn(rows, k, generator=fresh) + torch.randn(rows, 8, generator=fresh) @ shared / 3) * sizes


def hessian_of(x):
    blocks = hessian.as_blocks(x, hessian.block_width(x.shape[1]))
    return blocks.mT @ blocks / len(x)


def rounded(weight, chosen, recorded=None, device=DEVICE):
    """The weight as a reader of the file sees it, and the error that the encoder reported."""
    recorded = None if recorded is None else recorded.to(device)
    tensors, error = chosen.encode(weight, Task("layer", "best", device, hessian=recorded))
    assert {name: (t.shape, t.dtype) for name, t in tensors.items()} == chosen.specs(*weight.shape)
    if isinstance(chosen, INT8):
        return codec.rotate(tensors["weight"] * tensors["weight_scale"], chosen.rotation), error
    codes, groups, rows = (tensors[f"weight{part}"] for part in ("", "_s_rel", "_s_channel"))
    if isinstance(chosen, W6A8):
        packed = kernels.Packed(codes, groups.view(torch.uint8), rows, chosen.group_size, chosen.rotation)
        return kernels.dequantize(packed), error
    params = AsymW4A8Int8Layout.Params(
        scale=groups, s_channel=rows, codebook=tensors["weight_codebook"], convrot_groupsize=chosen.rotation,
        orig_dtype=torch.float32, orig_shape=weight.shape,
    )  # fmt: skip
    return AsymW4A8Int8Layout.dequantize(codes, params), error


def add_run(path, state, rows=512, seed=0):
    layers = {name[:-7]: w for name, w in state.items() if name.startswith("blocks") and w.dim() == 2}
    sums = {name: hessian_of(inputs(rows, w.shape[1], seed)) * rows for name, w in layers.items()}
    probes = {name: stats_file.probe(w) for name, w in layers.items()}
    stats_file.add_run(path, {name: w.shape for name, w in layers.items()}, probes, sums, dict.fromkeys(layers, rows))
    return path


@pytest.mark.parametrize(("k", "rotation"), [(512, 256), (576, 64)])
@pytest.mark.parametrize("kind", KINDS)
def test_calibration_lowers_the_output_error_on_other_inputs(kind, k, rotation):
    weight, chosen, held_out = torch.randn(96, k), kind[0](kind[1], rotation), inputs(1000, k, seed=1)
    plain, weight_error = rounded(weight, chosen)
    calibrated, reported = rounded(weight, chosen, hessian_of(inputs(2000, k)))
    before, after = (relative_error(held_out @ w.t(), held_out @ weight.t()) for w in (plain, calibrated))
    assert after < 0.65 * before
    assert reported == pytest.approx(after, rel=0.1)
    assert weight_error == pytest.approx(relative_error(plain, weight), rel=1e-3)


def test_the_batched_steps_are_textbook_gptq():
    values, recorded = torch.randn(8, 256) * 30, hessian.damped(hessian_of(inputs(1000, 256)))
    _, _, levels = gptq.round_rows(values, gptq.feedback(recorded), gptq.eight_bit_grid(CPU), 16)
    rest, root = values.double(), torch.linalg.cholesky(recorded[0].double().inverse(), upper=True)
    for j in range(256):
        rest[:, j:] -= torch.outer(rest[:, j] - rest[:, j].round().clamp(-127, 127), root[j, j:] / root[j, j])
    assert (levels == rest.round()).all(dim=1).sum() >= 6  # a near tie sends the rest of its row another way


@needs_gpu
@pytest.mark.parametrize("kind", KINDS)
def test_the_gpu_rounds_as_well_as_the_cpu(kind):
    weight, chosen, recorded = torch.randn(301, 1024).bfloat16(), kind[0](kind[1], 256), hessian_of(inputs(2000, 1024))
    x = inputs(1000, 1024, seed=1)
    cpu, gpu = (
        relative_error(x @ rounded(weight, chosen, recorded, device)[0].t(), x @ weight.float().t())
        for device in (CPU, DEVICE)
    )
    assert gpu == pytest.approx(cpu, rel=0.02)


@given(st.sampled_from(KINDS), st.integers(-12, 12), st.integers(-12, 12), st.sampled_from(["one", "dead", "none"]))
def test_any_magnitude_and_degenerate_inputs_give_a_sound_weight(kind, weight_exponent, input_exponent, trouble):
    weight, x = torch.randn(5, 128) * 10.0**weight_exponent, inputs(300, 128) * 10.0**input_exponent
    weight[2] = 0
    x = {"one": x[:1], "dead": x * (torch.arange(128) >= 64), "none": x * 0}[trouble]
    result, error = rounded(weight, kind[0](kind[1], 64), hessian_of(x))
    assert relative_error(result, weight) < (0.2 if kind[0] == W4A8 else 0.08)
    assert result[2].abs().max() <= 1e-6 * weight.abs().max() and error < 1


def test_the_recorder_samples_long_inputs_and_tames_huge_tokens():
    layer, x = torch.nn.Linear(256, 4).to(DEVICE), torch.randn(2, 3000, 256) * torch.linspace(1, 2, 256)
    expected = hessian_of(x.flatten(0, 1))
    x[0, ::100] *= 1000
    recorder = Recorder({"layer": 256, "odd": 100}, CPU)
    with recorder.listening({"layer": layer}):
        for _ in range(20):
            layer(x.to(DEVICE))
        layer(x[:, :0].to(DEVICE))
    layer(x.to(DEVICE))
    distinct = 6000 * (1 - (1 - ROWS_A_CALL / 6000) ** 20)  # of 20 samples of the same rows
    assert recorder.rows == {"layer": pytest.approx(distinct, rel=0.02)}
    mean = recorder.sums["layer"] / recorder.rows["layer"]
    assert relative_error(mean[0].diagonal(), expected[0].diagonal()) < 0.15


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("blank", [0, 40])
def test_ordinary_rows_are_summed_as_they_are_even_among_blank_ones(dtype, blank):
    x = (torch.randn(64, 256) * 8000).to(dtype)  # their lengths overflow float16
    x[:blank] = 0
    for device in {CPU, DEVICE}:
        recorder = Recorder({"layer": 256}, device)
        with torch.autocast(DEVICE.type):
            recorder.add("layer", x.to(DEVICE)), recorder.add("layer", x[-1:].to(DEVICE))
        rows = torch.cat([x, x[-1:]]).float()
        assert relative_error(recorder.sums["layer"][0].cpu(), rows.T @ rows) < 1e-5


def test_rows_that_come_again_count_once():
    layer, text = torch.nn.Linear(256, 4), torch.nn.functional.layer_norm(torch.randn(77, 256), [256])
    recorder = Recorder({"layer": 256}, CPU)
    with recorder.listening({"layer": layer}):
        for _ in range(20):
            layer(text)
    assert recorder.rows["layer"] == 77
    assert relative_error(recorder.sums["layer"] / 77, hessian_of(text)) < 1e-5


def record_calls(path, *calls):
    """Returns the rows that the file then counts."""
    layer, recorder = torch.nn.Linear(256, 4), Recorder({"layer": 256}, CPU)
    with recorder.listening({"layer": layer}):
        for x in calls:
            layer(x)
    stats_file.add_run(path, {"layer": (4, 256)}, {}, recorder.sums, recorder.rows, recorder.hashes())
    return stats_file.Statistics(path).rows["layer"]


def test_rows_count_once_across_runs(tmp_path):
    path, (first, second) = tmp_path / "a.safetensors", torch.randn(2, 77, 256)
    runs = ([first], [first], [second], [torch.cat([second, first])], [first[:9], torch.randn(5, 256)])
    assert [record_calls(path, *calls) for calls in runs[:4]] == [77, 77, 154, 154]
    recorded = stats_file.Statistics(path)
    assert recorded.runs == 2
    assert relative_error(recorded.hessian("layer", CPU), hessian_of(torch.cat([first, second]))) < 1e-3
    assert record_calls(path, *runs[4]) == 159


def test_long_runs_count_once_and_keep_the_file_small(tmp_path):
    path, (first, second) = tmp_path / "a.safetensors", torch.randn(2, 10, 600, 256)
    counts = [record_calls(path, *run) / (10 * ROWS_A_CALL) for run in (first, first, second, first, second)]
    assert counts == [1, 1, 2, 2, 2]
    assert len(stats_file.Statistics(path).seen("layer")) == stats_file.REMEMBERED_ROWS + 2


def test_a_file_without_hashes_is_continued(tmp_path):
    path, x = tmp_path / "a.safetensors", torch.randn(77, 256)
    stats_file.add_run(path, {"layer": (4, 256)}, {}, {"layer": hessian_of(inputs(100, 256)) * 100}, {"layer": 100})
    assert load_file(path).keys() == {"layer.rms", "layer.correlation"}
    assert [record_calls(path, x) for _ in range(2)] == [177, 177]


@given(st.lists(st.sets(st.integers(0, 30), min_size=1), max_size=8))
def test_each_row_is_new_exactly_once(runs):
    hashes = torch.randint(1 << 62, (31,), generator=torch.Generator().manual_seed(0))
    seen, total = torch.empty(0, dtype=torch.int64), 0
    for run in runs:
        new, seen = stats_file.count_new(hashes[sorted(run)], seen)
        total += new
    assert total == len(set().union(*runs))


def test_runs_are_weighed_by_their_rows_and_the_file_is_small(tmp_path):
    state = toy_model()
    path = add_run(add_run(tmp_path / "a.safetensors", state, 300), state, 900, seed=1)
    read = stats_file.Statistics(path)
    assert (read.runs, read.rows["blocks.1.down"]) == (2, 1200)
    expected = hessian_of(torch.cat([inputs(300, 512), inputs(900, 512, seed=1)]))
    assert relative_error(read.hessian("blocks.1.down", CPU), expected) < 1e-3
    assert path.stat().st_size < 280 * 2 * (256 + 512)
    add_run(path, state)
    with pytest.raises(W6A8Error, match="changed while it was in use"):
        read.hessian("blocks.1.down", CPU)


@pytest.mark.parametrize(("wanted", "offered"), [("", "model.diffusion_model."), ("model.", "model.language_model.")])
def test_layers_are_found_under_another_prefix(wanted, offered):
    shapes = {"layers.0.q": (4, 8), "layers.0.k": (2, 8)}
    other = {"vae.layers.0.q": (4, 8), "vae.layers.0.k": (3, 8)}
    found = match_layers(
        {wanted + n: s for n, s in shapes.items()}, other | {offered + n: s for n, s in shapes.items()}
    )
    assert found == {wanted + name: offered + name for name in shapes}


def test_command_line(tmp_path, capsys):
    state, output, report = toy_model(), tmp_path / "out.safetensors", tmp_path / "report.json"
    source = save({f"model.diffusion_model.{k}": v for k, v in state.items()}, tmp_path / "model.safetensors")
    statistics = add_run(tmp_path / "statistics.safetensors", state, rows=200)
    arguments = (source, "-o", output, "--calibration", statistics, "--report", report)

    def reported():
        (file,) = json.loads(report.read_text())["files"]
        return file, {check["name"]: check["passed"] for check in file["checks"]}

    assert convert(*arguments) == 1 and not output.exists()
    assert "no layer would be calibrated" in (refusal := capsys.readouterr().err) and "about 1 more run " in refusal
    add_run(statistics, state, seed=1)
    assert convert(*arguments) == 0
    assert convert(*arguments) == 0 and "skipped" in capsys.readouterr().out
    add_run(statistics, state, seed=2)
    assert convert(*arguments) == 1  # more data makes it another job
    assert convert(*arguments, "--force") == 0
    file, checks = reported()
    assert checks["calibration"] and file["mean_output_error"] < 0.012 and file["mean_error"] is None


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("missing", "no such calibration file"),
        ("a model", "not a calibration file"),
        ("newer", "version 2, and this pack reads version 1"),
        ("list", "list of layers is damaged"),
        ("tensor", "layer blocks.0.up: its statistics are missing"),
        ("NaN", "layer blocks.0.up: its statistics are damaged"),
        ("impossible", "layer blocks.0.up: its calibration statistics are damaged"),
        ("other weights", "same layers but other weights"),
        ("other shapes", "0 of its 4 layers fit"),
    ],
)
def test_bad_statistics_are_refused(tmp_path, capsys, fault, message):
    state = toy_model()
    recorded = {"other weights": toy_model(), "other shapes": toy_model(width=128)}.get(fault, state)
    source, path = save(state, tmp_path / "model.safetensors"), add_run(tmp_path / "good.safetensors", recorded)
    tensors, header = load_file(path), header_of(path)
    about = {"newer": '{"version": 2}', "list": '{"version": 1, "layers": 3}'}.get(fault, header[stats_file.KEY])
    if fault == "tensor":
        del tensors["blocks.0.up.rms"]
    if fault in ("NaN", "impossible"):
        tensors["blocks.0.up.correlation"] = torch.full((1, 32640), torch.nan if fault == "NaN" else -1.0).half()
    path = save(tensors, tmp_path / "bad.safetensors", {stats_file.KEY: about})
    path = {"missing": tmp_path / "none", "a model": source}.get(fault, path)
    assert convert(source, "-o", tmp_path / "out.safetensors", "--calibration", path) != 0
    assert message in capsys.readouterr().err
    assert not list(tmp_path.glob("out*"))
