import json
import os
import re
import subprocess
import sys

import pytest
import torch
from support import needs_gpu, needs_host

from testbed import ROOT, stored_weights
from testbed.families import FAMILIES
from testbed.kernel_times import part_of

needs_host()

import comfy.model_management


@needs_gpu
def test_the_tests_start_as_comfyui_does():
    wanted = "native" if "native" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") else "cudaMallocAsync"
    assert torch.cuda.get_allocator_backend() == wanted
    assert comfy.model_management.args.cuda_malloc == (wanted == "cudaMallocAsync")
    can_stream = comfy.model_management.is_nvidia() and torch.__version__ >= "2.8"
    assert comfy.memory_management.aimdo_enabled == (can_stream and os.environ.get("W6A8_TEST_DYNAMIC_VRAM") != "0")


@pytest.mark.usefixtures("folders")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_small_family_loads_whole_and_runs(name):
    family = FAMILIES[name]
    state = family.state()
    patcher = family.load(state)
    assert type(patcher.model.model_config).__name__ == family.host_config
    assert set(patcher.model.diffusion_model.state_dict()) == set(state)

    comfy.model_management.load_models_gpu([patcher])
    inputs = family.inputs(patcher)
    predicted = (inputs["x"] - patcher.model.apply_model(**inputs)) / inputs["t"]
    assert 0.2 < predicted.std() < 5


@pytest.mark.parametrize(
    ("kernel", "part"),
    [
        ("gemm_wgmma", "gemm"),
        ("dequant_gemm_wgmma", "gemm"),
        ("gemv", "gemm"),
        ("prepare", "prepare"),
        ("qk_rope", "rest"),
        ("head_norm", "rest"),
        ("void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, 128, 64, 4>>", "attention"),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention"),
        ("fmha_cutlassF_bf16_aligned_64x128_rf_sm80", "attention"),
        ("void quant_v_int8_kernel<__nv_bfloat16>", "attention"),
        ("sm90_xmma_fprop_implicit_gemm_bf16bf16_bf16f32_f32_nhwckrsc_nhwc", "rest"),
        ("nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", "dense"),
        ("void gemv2T_kernel_val<int, int, float>", "dense"),
    ],
)
def test_kernels_are_sorted_by_name(kernel, part):
    assert part_of(kernel) == part


def test_random_q6_k_blocks_decode_to_weights_of_the_usual_size():
    gguf = pytest.importorskip("gguf")
    blocks = stored_weights.random_q6_k(torch.empty(64, 1024))
    weight = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.Q6_K)
    assert weight.shape == (64, 1024) and weight.std() == pytest.approx(1 / 32, rel=0.05)


def test_q8_0_blocks_decode_to_the_weight():
    gguf = pytest.importorskip("gguf")
    weight = torch.randn(8, 64)
    decoded = gguf.dequantize(stored_weights.q8_0(weight)["weight"].numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert (torch.from_numpy(decoded) - weight).abs().max() < weight.abs().max() / 250


@pytest.fixture
def benchmark_command(tmp_path):
    def run(name, *arguments):
        command = [sys.executable, "-m", f"benchmarks.{name}", *map(str, arguments)]
        environment = os.environ | {"COMFY_W6A8_CACHE": str(tmp_path / "cache")}
        return subprocess.run(command, cwd=ROOT, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    return run


@pytest.mark.slow
def test_step_gives_the_table_and_a_failure_is_a_gap(tmp_path, benchmark_command):
    arguments = ["--size", "small", "--families", "flux1", "wan", "--rounds", 1, "--attention", "exact", "--profile"]
    arguments += ["--contestants", "bf16", "fp8", "int8", "gguf", "pack", "--gguf", tmp_path / "missing"]
    printed = benchmark_command("step", *arguments, "--json", tmp_path / "step.json")
    assert "GGUF Q6_K failed: ModuleNotFoundError" in printed

    record, product = json.loads((tmp_path / "step.json").read_bytes()), 1
    for family in record["families"].values():
        rows = {row["contestant"]: row for row in family}
        assert rows.pop("gguf")["wall_ms"] is None
        assert not [row["failure"] for row in rows.values() if row["failure"]]
        assert all(row["wall_ms"] > 0 and row["kernels"] for row in rows.values())
        assert all(0 < rows[name]["error"] < 0.1 for name in ("fp8", "int8", "pack"))
        product *= rows["fp8"]["wall_ms"] / rows["pack"]["wall_ms"]

    means = record["ratios"]["Geometric mean of all"]
    assert means["Over Stock FP8"] == pytest.approx(product**0.5)
    assert means["Over GGUF Q6_K"] is None


@pytest.mark.slow
def test_the_table_of_sizes_knows_flux_as_it_was_released(benchmark_command):
    assert "| Flux.1 | 23.8 | 12.0 | 9.8 | 9.8 | 16 GB | 12 GB |" in benchmark_command("sizes")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_encoder_benchmarks_run_in_their_small_size(benchmark_command):
    assert "held-back prompts" in benchmark_command("one_click", "--small")
    assert "Read from the cache" in benchmark_command("one_click", "--small", "--model", "flux1")
    assert "| This pack, W6A8 |" in benchmark_command("generation", "--small", "--tokens", 2)


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="reads a process's shared memory")
def test_the_whole_job_runs_in_its_small_size(tmp_path, benchmark_command):
    pytest.importorskip("gguf")
    printed = benchmark_command("job", "--small", "--sides", "stock", "first", "--json", tmp_path / "job.json")
    record = json.loads((tmp_path / "job.json").read_bytes())

    for part, loaders in (("flux", {"load model"}), ("wan", {"load model high", "load model low"})):
        stock, pack = record[part]["stock"], record[part]["first"]
        assert set(stock["first"]["shown"]) == {"save"}
        assert set(pack["first"]["shown"]) >= {"load encoder", *loaders}
        assert pack["first"]["shown"]["load encoder"]["text"][0] in printed
        assert f"{pack['first']['seconds']:.2f} ({pack['first']['seconds'] / stock['first']['seconds']:.2f})" in printed

        for side in (stock, pack):
            first, samplers = side["first"], {name for name in side["first"]["nodes"] if name.startswith("sample")}
            assert sum(first["nodes"].values()) == pytest.approx(first["seconds"], rel=0.05, abs=0.5)
            assert samplers and all(0 < first["first_steps"][name] < first["nodes"][name] for name in samplers)
            assert samplers <= set(side["next"]["nodes"]) and not {"encode", *loaders} & set(side["next"]["nodes"])
            assert side["peak_ram"] > 200e6

    assert set(record["quantize"]) == {"BF16", "FP8", "INT8", "Q8_0"}
    assert all("W6A8" in run["shown"]["load model"]["text"][0] for run in record["quantize"].values())
    assert 1e-3 < record["error"]["stock"] < 0.05 and 1e-3 < record["error"]["pack"] < 0.05


def test_no_test_imports_a_benchmark():
    importing = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    paths = {*ROOT.glob("tests/**/*.py"), *ROOT.glob("testbed/*.py")}
    paths -= set(ROOT.glob("tests/fixtures/released/**/*.py"))  # these run on the checkouts of old releases
    assert paths and not [path for path in paths if importing.search(path.read_text(encoding="utf-8"))]


@pytest.mark.slow
def test_leftover_shows_that_tracing_takes_most_of_torchs_traffic(benchmark_command):
    table = benchmark_command("leftover", "--families", "ideogram4")
    assert 0 < int(re.search(r"\| Ideogram 4 \| (\d+)%", table)[1]) < 50
