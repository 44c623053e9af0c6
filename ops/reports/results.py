"""What the converter has to say of one file, and Inspect of one loaded model."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ...kernels.log import printable
from ..errors import counted
from ..files.record import Record
from ..sizes import human_size
from .card_report import CardReport, SmallestCard, card_size
from .credits import Credits
from .report import Report, columns, provenance_lines, ranking_table, summary


@dataclass(frozen=True)
class Failed:
    source: str
    message: str
    output: str | None = None  # that was to be made of it


@dataclass(frozen=True)
class Converted:
    source: str
    output: str
    file_bytes: int
    fit: CardReport | None
    status: str  # "planned", "converted" or "skipped"
    report: Report
    bits_per_weight: float  # of the whole file
    smallest_card: SmallestCard
    credits: Credits


@dataclass(frozen=True)
class Verified:
    source: str | None
    output: str
    formats: Counter[str]  # packed layers, by the label of their format
    errors: dict[str, float]  # of each packed layer against the source
    notes: list[str]
    record: Record | None

    def __str__(self) -> str:
        layers = " and ".join(counted(count, f"{label} layer") for label, count in self.formats.most_common())
        checked = f"all {len(self.record.crc32)} checksums match" if self.record else "no checksums"
        text = f"{layers or 'no quantized layer'}, sound structure, finite values, {checked}"
        if not self.errors:
            return text
        worst = max(self.errors, key=self.errors.__getitem__)
        mean = sum(self.errors.values()) / len(self.errors)
        return f"{text}; error against the source: mean {mean:.2%}, worst {self.errors[worst]:.2%} ({worst})"


@dataclass(frozen=True)
class Card:
    name: str
    memory: int | None
    native: list[str]  # the number formats that it multiplies in hardware
    backends: list[str]
    declined: dict[str, str]  # the other backends, with the reason


@dataclass(frozen=True)
class KernelCalls:
    ran: dict[str, int]
    slow: bool
    cause: str
    text: str


@dataclass(frozen=True)
class BlockCalls:
    fused: int
    unfused: dict[str, int]  # by the reason
    text: str


@dataclass(frozen=True)
class Lora:
    name: str
    strength: float
    layers: dict[str, int]  # by how it runs in them
    noisy: bool
    text: str


@dataclass(frozen=True)
class Inspected:
    source: str  # "MODEL" or "CLIP"
    name: str  # the files and nodes that made it
    report: Report
    card: Card
    backend: KernelCalls
    fusion: BlockCalls | None
    attention: dict[str, Any] | None  # as the attention patch tells it
    loras: list[Lora]
    recommendation: str

    status = "inspected"

    def setting(self) -> list[str]:
        """Its card, its kernels, the advice, and how it was made."""
        memory = f", {card_size(self.card.memory)}" if self.card.memory else ""
        native = f"; native formats: {', '.join(self.card.native)}" if self.card.native else ""
        return [
            f"Card: {self.card.name}{memory}{native}",
            f"Backend: {self.backend.text}{', a slow fallback' if self.backend.slow else ''}",
            f"Recommendation: {self.recommendation}",
            *provenance_lines(self.report.record),
        ]

    def remarks(self) -> list[str]:
        running = (self.fusion.text if self.fusion else "", self.attention["text"] if self.attention else "")
        return [*(printable(lora.text) for lora in self.loras), *filter(None, running)]

    def __str__(self) -> str:
        lines = [printable(self.name)] if self.name else []
        lines += [summary(self.report), *self.setting(), *self.remarks()]
        lines += [f"Failed check, {check.name}: {check.detail}" for check in self.report.checks if not check.passed]
        lines += [f"Note: {note.text}" for note in self.report.notes]
        if self.report.ranking is not None:
            lines += ["", ranking_table(self.report.ranking)]
        cells = [
            (printable(row.layer), row.format.label, human_size(row.bytes), row.error_text, row.backend, row.reason)
            for row in self.report.layers
        ]
        return "\n".join([*lines, "", columns([("Layer", "Format", "Size", "Error", "Backend", "Reason"), *cells])])


Result = Failed | Converted | Verified | Inspected
