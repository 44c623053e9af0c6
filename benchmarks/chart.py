"""Draw the results of `benchmarks.linear --json FILE` as SVG: speed over BF16, layer by layer."""

from __future__ import annotations

import argparse
import json
from html import escape
from pathlib import Path
from typing import Any

SERIES = {"pack": "#2f7fd9", "kitchen INT8": "#8a8f98", "kitchen W6A8": "#e07b00"}
_LEFT, _TOP, _UNIT, _BAR, _ROW = 230, 58, 230, 8, 34


def draw(results: dict[str, Any]) -> str:
    layers, parts = results["layers"], []
    bottom = _TOP + _ROW * len(layers)

    def text(x: float, y: float, words: str, style: str = "") -> None:
        parts.append(f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>')

    text(12, 20, f"Speed of one linear layer over BF16 ({results['machine']})", 'font-weight="bold"')
    for index, (name, colour) in enumerate(SERIES.items()):
        parts.append(f'<rect x="{_LEFT + 120 * index}" y="33" width="10" height="10" fill="{colour}"/>')
        text(_LEFT + 120 * index + 15, 42, name)
    for ratio in (0.5, 1, 1.5, 2):
        x, colour = _LEFT + _UNIT * ratio, "#444" if ratio == 1 else "#ddd"
        parts.append(f'<path d="M{x:.0f} {_TOP - 5}V{bottom}" stroke="{colour}"/>')
        text(x, bottom + 15, "BF16" if ratio == 1 else f"{ratio}x", 'text-anchor="middle"')
    for row, (layer, result) in enumerate(layers.items()):
        top = _TOP + _ROW * row
        text(_LEFT - 8, top + 16, f"{layer}, M = {result['shape'][0]}", 'text-anchor="end"')
        for index, (name, colour) in enumerate(SERIES.items()):
            ratio, y = result["ms"]["BF16"][1] / result["ms"][name][1], top + index * (_BAR + 1)
            parts.append(f'<rect x="{_LEFT}" y="{y}" width="{_UNIT * ratio:.0f}" height="{_BAR}" fill="{colour}"/>')
            if not index:
                text(_LEFT + _UNIT * ratio + 4, y + _BAR, f"{ratio:.2f}", f'font-size="10" fill="{colour}"')
    frame = f'xmlns="http://www.w3.org/2000/svg" width="760" height="{bottom + 26}" font-family="sans-serif"'
    page = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg {frame} font-size="12">', page, *parts, "</svg>\n"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("svg", type=Path)
    arguments = parser.parse_args()
    arguments.svg.write_text(draw(json.loads(arguments.results.read_bytes())), encoding="utf-8")


if __name__ == "__main__":
    main()
