import re
from html import unescape

from comfy_w6a8.ops.formats import W4A8, W6A8
from comfy_w6a8.ops.reports import charts
from comfy_w6a8.ops.reports.report import LayerRow, Report


def layer(name, size=100, error=0.02, kind=W6A8, seconds=None):
    return LayerRow(name, (256, 256), kind(16, 256), True, "", 2 * size, size, False, error, seconds=seconds)


def texts(chart):
    return [unescape(text) for text in re.findall(r"<text[^>]*>([^<]*)</text>", chart)]


def test_bytes_and_time_are_summed_over_the_blocks():
    layers = [layer(f"blocks.{i}.ffn.0", 3000, seconds=0.1) for i in range(2)] + [
        layer("blocks.0.q", 1000, seconds=0.6)
    ]
    _, size, time = charts.sizes(Report([], [], None, 20_000, 10_000, [], layers)).split("<figure>")[1:]
    assert texts(size)[::2] == ["blocks.*.ffn.0", "blocks.*.q", "other tensors"]
    assert [text.rpartition(" ")[2] for text in texts(size)[1::2]] == ["60%", "10%", "30%"]
    assert texts(time) == ["blocks.*.q", "600.0 ms, 75%", "blocks.*.ffn.0", "200.0 ms, 25%"]


def test_errors_are_drawn_only_where_they_differ():
    alike = [layer(f"blocks.{i}.q", error=0.0198 + i * 1e-6) for i in range(9)]
    assert charts.layer_errors(alike) == "<p>W6A8 group 16, weight error: 1.98% in 9 layers. None stands out.</p>"
    assert texts(charts.layer_errors([*alike, layer("<odd>", error=0.05)]))[2:] == ["<odd>", "5.00%"]
    coarser = layer("blocks.0.k", error=0.07, kind=W4A8)  # usual for its format, so no outlier
    assert texts(charts.layer_errors([*alike, coarser]))[2:] == ["W4A8, weight error", "7.00% in 1 layer"]
    assert charts.layer_errors([layer("blocks.0.q", error=None)]) == ""
