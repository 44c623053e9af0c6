import os
import subprocess
import sys
from pathlib import Path

import pytest

from testbed import ROOT, peak_ram

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and forks")]


def test_peak_ram_is_flat_at_ten_times_the_layers(tmp_path):
    (_, few), (size, many) = (peak_ram.of_conversion(tmp_path, layers, (2048, 2048)) for layers in (6, 60))
    assert many < 1 << 30
    assert many - few < size / 8


def run_harshly(job, folder):
    command = [sys.executable, Path(__file__).with_name("harsh_runs.py"), job, folder]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)


def test_a_source_larger_than_ram_converts(tmp_path):
    pytest.importorskip("gguf")
    run_harshly("squeeze", tmp_path)


def test_a_killed_conversion_leaves_no_bad_file_and_the_rerun_clears_up(tmp_path):
    run_harshly("kill", tmp_path)
