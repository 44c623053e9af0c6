import json

import pytest
import torch
from support import needs_host

from benchmarks import contestants, step, step_tables
from benchmarks.kernel_times import KernelTime, part_of
from benchmarks.step_tables import Result
from testbed.families import FAMILIES

needs_host()

import comfy.model_management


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


def test_ratios_and_their_means():
    def family(dense_ms):
        attention = [KernelTime("flash", "attention", 10, 1)]
        return [
            Result("bf16", wall_ms=dense_ms, peak_mib=200, kernels=attention),
            Result("pack", wall_ms=20, peak_mib=100, kernels=attention),
            Result("unfused", wall_ms=24),
            Result("pack", "cuda/mma", 25),
            Result("unfused", "cuda/mma", 28),
        ]

    rows = step_tables.summary({"flux1": [*family(30), Result("fp8", wall_ms=22)], "wan": family(90)})
    assert rows["Flux.1"]["Over Stock FP8"] == pytest.approx(1.1)
    means = rows["Geometric mean of all"]
    assert means["Outside attention, over BF16"] == pytest.approx(4)
    assert means["Peak memory, of BF16's"] == pytest.approx(0.5)
    assert means["Share of fusing's gain on cuda/mma"] == pytest.approx(0.75)
    assert means["Over Stock FP8"] is None


def test_random_q6_k_blocks_decode_to_weights_of_the_usual_size():
    gguf = pytest.importorskip("gguf")
    blocks = contestants._random_q6_k(torch.empty(64, 1024))
    weight = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.Q6_K)
    assert weight.shape == (64, 1024) and weight.std() == pytest.approx(1 / 32, rel=0.05)


@pytest.mark.slow
def test_one_command_gives_the_table_and_a_failure_is_a_gap(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path / "cache"))
    arguments = ["--size", "small", "--families", "flux1", "--rounds", "1", "--attention", "exact", "--profile"]
    arguments += ["--contestants", "bf16", "fp8", "int8", "gguf", "pack", "--gguf", str(tmp_path / "missing")]
    step.run(step.parse([*arguments, "--json", str(tmp_path / "step.json")]))

    rows = {row["contestant"]: row for row in json.loads((tmp_path / "step.json").read_bytes())["families"]["flux1"]}
    assert rows.pop("gguf")["wall_ms"] is None
    assert "GGUF Q6_K failed: ModuleNotFoundError" in capsys.readouterr().out
    assert not [row["failure"] for row in rows.values() if row["failure"]]
    assert all(row["wall_ms"] > 0 and row["kernels"] for row in rows.values())
    assert all(0 < rows[name]["error"] < 0.1 for name in ("fp8", "int8", "pack"))
