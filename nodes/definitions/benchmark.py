"""The node that checks and times the kernels on this card."""

from __future__ import annotations

import uuid

import comfy.model_management
from comfy_api.latest import io

from ..cli import benchmark, benchmark_report
from ..loading.conversions import progress_bar
from . import common


class W6A8Benchmark(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="W6A8Benchmark",
            search_aliases=["speed test", "gpu test", "self check"],
            display_name="Benchmark (W6A8)",
            category=common.CATEGORY,
            description="Checks the pack's kernels on this card and times them against BF16, FP8 and ComfyUI's own. "
            "It needs no model, and sends nothing anywhere.",
            outputs=[io.String.Output("report")],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls) -> str:
        return uuid.uuid4().hex  # every run measures again

    @classmethod
    def execute(cls) -> io.NodeOutput:
        device = comfy.model_management.get_torch_device()
        if device.type != "cpu":
            comfy.model_management.free_memory(benchmark.NEEDED_BYTES, device)
        try:
            report = benchmark_report.for_panel(benchmark.start(device, progress_bar()).finished())
        finally:
            comfy.model_management.soft_empty_cache()
        return io.NodeOutput(report["markdown"], ui={"w6a8": [report]})
