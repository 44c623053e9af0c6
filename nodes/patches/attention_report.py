"""What Inspect says of a model's attention: which kernels ran, and whether another choice would be much faster."""

from __future__ import annotations

from collections import Counter
from typing import Any

from ..patch_switches import why_off
from . import attention_ranking
from .attention import CHOICES, COMFYUI, EXACT, FASTEST, OTHER_NODE, OVERRIDE, Use, chooser_of, replaces

_MUCH_FASTER = 1.2


def _pass_ms(uses: Counter[Use], choice: str | None) -> float | None:
    """Attention's time in one pass, scaled from the trials: under `choice`, or as it ran. None if one is untimed."""
    total = 0.0
    for (call, needs_exact, name), count in uses.items():
        if choice is not None and not replaces(choice, call.comfy_kernel):
            name = call.comfy_kernel
        elif choice is not None:
            name, _kernel = attention_ranking.fastest(call, needs_exact or choice == EXACT)
        cost = attention_ranking.rank(call, needs_exact).costs.get(name)
        if cost is None:
            return None
        total += cost * call.scores * count
    return total


def advice(choice: str, ms: dict[str, float | None]) -> str:
    """The exact choice comes first. The other is named too only where it gains much over that."""
    now = to_beat = ms[choice]
    if now is None or to_beat is None:
        return ""
    offers = []
    for other, caveat in ((EXACT, ""), (FASTEST, ", with a slightly different picture")):
        then = ms[other]
        if then is not None and then * _MUCH_FASTER <= to_beat:
            offers.append(f"'{other}' would make it about {now / then:.1f} times as fast{caveat}")
            to_beat = then
    return f"setting attention to {', and '.join(offers)}" if offers else ""


def _why_unknown(patcher: Any) -> str:
    chooser = chooser_of(patcher)
    if OVERRIDE in patcher.model_options.get("transformer_options", {}):
        return f"The pack leaves attention alone, because {OTHER_NODE}."
    if chooser is None:
        reason = why_off("attention")
        return f"Attention is ComfyUI's choice{f', because the patch is off ({reason})' if reason else ''}."
    if chooser.stood_aside:
        return f"The pack leaves attention alone, because {chooser.stood_aside}."
    if not chooser.uses:
        return "No attention has been seen yet; to see its kernel, connect a sampler to the input 'after'."
    return ""


def attention_report(patcher: Any) -> dict[str, Any]:
    """Plain data for a MODEL, with one sentence as "text". Shapes that have no ranking yet are timed now."""
    chooser = chooser_of(patcher)
    choice, unknown = chooser.choice if chooser else COMFYUI, _why_unknown(patcher)
    result = {"choice": choice, "ran": {}, "ms": {}, "rejected": {}, "advice": "", "text": unknown}
    if unknown or chooser is None:
        return result

    uses = chooser.uses
    ran: Counter[str] = Counter()
    rejected: dict[str, str] = {}
    for use, count in uses.items():
        ran[use.kernel] += count
        rejected |= attention_ranking.rank(use.call, use.needs_exact or choice == EXACT).rejected

    ms = {option: _pass_ms(uses, None if option == choice else option) for option in CHOICES}
    better = advice(choice, ms)
    chosen_by = choice if any(replaces(choice, use.call.comfy_kernel) for use in uses) else COMFYUI
    text = f"Attention ran on {' and '.join(name for name, _ in ran.most_common())} ({chosen_by})"
    text += f"; {better}." if better else "."
    return result | {"ran": dict(ran), "ms": ms, "rejected": rejected, "advice": better, "text": text}
