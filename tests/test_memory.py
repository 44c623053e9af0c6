import sys

import pytest

from benchmarks.memory import measure


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_ram_is_flat_at_ten_times_the_layers(tmp_path):
    (_, few), (size, many) = (measure(tmp_path, layers, (2048, 2048)) for layers in (6, 60))
    assert many < 1 << 30
    assert many - few < size / 8
