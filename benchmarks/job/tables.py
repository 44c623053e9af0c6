"""What the benchmark prints."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from ..timing import print_table

Record = Mapping[str, Any]

# In the order in which they run: the later starts find what the first one left.
SIDES = {
    "stock": "Stock",
    "first": "Pack, very first start",
    "later": "Pack, later start",
    "uncached": "Pack, later start, cache off",
}
_FIGURES: dict[str, Callable[[Record], float]] = {
    "First picture, s": lambda side: side["first"]["seconds"],
    "Next picture, s": lambda side: side["next"]["seconds"],
    "Peak private RAM, GB": lambda side: side["peak_ram"] / 1e9,
}


def breakdown(run: Record) -> dict[str, float]:
    """Seconds. Both models of a workflow add up, and a sampler's first step includes moving its model to the card."""

    def total(times: Mapping[str, float], prefix: str) -> float:
        return sum(seconds for node, seconds in times.items() if node.startswith(prefix))

    stages = {name: total(run["nodes"], name) for name in ("load encoder", "load model", "load LoRA", "encode")}
    stages["first step"] = total(run["first_steps"], "sample")
    stages["other steps"] = total(run["nodes"], "sample") - stages["first step"]
    return stages | {"the rest": run["seconds"] - sum(stages.values())}


def print_start(start: Record) -> None:
    switches = {"dynamic VRAM": start["dynamic_vram"], "pinned memory": start["pinned_memory"]}
    facts = [f"allocator {start['allocator']}", *(f"{name} {'on' if on else 'off'}" for name, on in switches.items())]
    print(f"ComfyUI sees {start['free'] / 1e9:.1f} of {start['total'] / 1e9:.1f} GB free;", ", ".join(facts), "\n")


def print_run(title: str, run: Record) -> None:
    """What the nodes say, and the profile if there is one."""
    for node, shown in run["shown"].items():
        if node != "show":
            for line in (*shown.get("text", ()), *shown.get("warnings", ())):
                print(f"{title}, {node}: {line}")
    print(run["profile"], flush=True)


def print_side(side: str, result: Record) -> None:
    """At once, because the table comes only after minutes."""
    if "failure" in result:
        print(f"{SIDES[side]} failed: {result['failure']}\n", flush=True)
    if "first" not in result:
        return
    print(f"{SIDES[side]}:", "; ".join(f"{name} {figure(result):.2f}" for name, figure in _FIGURES.items()))
    shares = (f"{loaded / 1e9:.2f} of {size / 1e9:.2f}" for loaded, size in result["next"]["on_the_card"])
    print(f"{SIDES[side]}, GB of each model on the card:", ", ".join(shares))
    print_run(SIDES[side], result["first"])


def print_job(title: str, results: Mapping[str, Record]) -> None:
    timed = {side: result for side, result in results.items() if "first" in result}

    def cell(figure: Callable[[Record], float], result: Record) -> str:
        share = f" ({figure(result) / figure(timed['stock']):.2f})" if "stock" in timed else ""
        return f"{figure(result):.2f}{share}"

    rows = [
        [SIDES[side], *(cell(figure, r) for figure in _FIGURES.values()), f"{r['next']['pinned_by_torch'] / 1e9:.2f}"]
        for side, r in timed.items()
    ]
    print_table([f"{title} (and of stock's)", *_FIGURES, "Pinned by torch, GB"], rows)

    stages = {SIDES[side]: breakdown(result["first"]) for side, result in timed.items()}
    rows = [[side, *(f"{seconds:.2f}" for seconds in times.values())] for side, times in stages.items()]
    print_table(["First picture, s", *next(iter(stages.values()), ())], rows)
