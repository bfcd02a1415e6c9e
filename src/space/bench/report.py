"""Measurements, and how they are shown."""

import math
import statistics
from dataclasses import asdict, dataclass, field, replace
from typing import Any

RUNC = "runc"

_PERCENTILES = (50, 90, 99)
# With fewer, p99 is only the worst sample.
_MIN_SAMPLES_FOR_P99 = 100
_HEADINGS = ["Measure", "Samples", "Space", "p99", "Baseline", "Its median", "Its p99", "Ratio", "Target"]


@dataclass
class Series:
    unit: str = "ms"
    samples: list[float] = field(default_factory=list)

    def percentile(self, percent: int) -> float:
        """By nearest rank, counted from the good end: p99 is always the bad case."""
        if percent == 50:  # By rank, it would be the better of two samples.
            return statistics.median(self.samples)
        ordered = sorted(self.samples, reverse=self.unit.endswith("/s"))
        return ordered[math.ceil(len(ordered) * percent / 100) - 1]

    def to_json(self) -> dict[str, Any]:
        figures = {f"p{percent}": round(self.percentile(percent), 2) for percent in _PERCENTILES}
        return {"unit": self.unit, "samples": len(self.samples), **figures}


@dataclass
class Row:
    key: str
    """Its name in JSON."""
    title: str
    space: Series = field(default_factory=Series)
    baseline: Series = field(default_factory=Series)
    baseline_name: str | None = None
    note: str | None = None
    """Why the baseline has no samples, although it has a name."""
    max_ratio: float | None = None
    min_ratio: float | None = None
    under: float | None = None
    percent: int = 50
    """Which of Space's percentiles is compared with the baseline's median."""

    @property
    def figure(self) -> float:
        return self.space.percentile(self.percent)

    @property
    def ratio(self) -> float | None:
        return self.figure / self.baseline.percentile(50) if self.baseline.samples else None

    @property
    def target(self) -> str | None:
        if self.max_ratio:
            return f"at most {self.max_ratio}"
        if self.min_ratio:
            return f"at least {self.min_ratio}"
        return f"under {self.under} {self.space.unit}" if self.under else None

    @property
    def is_met(self) -> bool | None:
        """None without a target, or without the baseline that the target needs."""
        if self.under:
            return self.figure < self.under
        if self.ratio is None or not self.target:
            return None
        return (self.min_ratio or 0) <= self.ratio <= (self.max_ratio or math.inf)

    def as_rate(self, size_mib: int) -> "Row":
        """Converts the times that it took to move `size_mib` into rates."""
        space, baseline = (
            Series("MiB/s", [size_mib / ms * 1000 for ms in side.samples])
            for side in (self.space, self.baseline)
        )
        return replace(self, space=space, baseline=baseline)


@dataclass(frozen=True)
class Conditions:
    runtime: str
    version: str
    accelerator: str
    isolation: str
    shape: str
    host: str
    podman: str | None
    """Its version, if it is installed."""

    def __str__(self) -> str:
        runtime = f"{self.runtime} {self.version}, accelerator {self.accelerator} ({self.isolation})"
        return "; ".join([runtime, self.shape, self.host, self.podman or "no podman"])


@dataclass(frozen=True)
class Report:
    conditions: Conditions
    runc: Series
    tables: dict[str, list[Row]]
    """By heading."""

    def to_json(self) -> dict[str, Any]:
        measures = {row.key: self._row_to_json(row) for rows in self.tables.values() for row in rows}
        return {**asdict(self.conditions), "runc_run_true": self.runc.to_json(), "measures": measures}

    def to_markdown(self) -> str:
        tables = (f"### {heading}\n\n{_table(rows)}" for heading, rows in self.tables.items())
        return "\n\n".join([str(self.conditions), *tables])

    def _row_to_json(self, row: Row) -> dict[str, Any]:
        runc = row.baseline if row.baseline_name == RUNC else self.runc
        target = row.target if row.under else f"{row.target} of {row.baseline_name}"
        return {
            "space": row.space.to_json(),
            "baseline": row.baseline_name,
            "bare": row.baseline.to_json() if row.baseline.samples else None,
            "ratio_to_bare": None if row.ratio is None else round(row.ratio, 3),
            "ratio_to_runc": round(row.figure / runc.percentile(50), 3) if row.space.unit == "ms" else None,
            "target": {"text": target, "met": row.is_met} if row.target else None,
            "note": row.note,
        }


def _table(rows: list[Row]) -> str:
    """Leaves out empty columns, and pads the others so that the table also reads well in a terminal."""
    columns = [column for column in zip(_HEADINGS, *map(_cells, rows), strict=True) if any(column[1:])]
    widths = [max(map(len, column)) for column in columns]
    headings, *body = (
        [cell.ljust(width) for cell, width in zip(line, widths, strict=True)]
        for line in zip(*columns, strict=True)
    )
    lines = [f"| {' | '.join(line)} |" for line in (headings, ["-" * width for width in widths], *body)]
    notes = dict.fromkeys(f"\nNot measured: {row.note}" for row in rows if row.note)
    return "\n".join([*lines, *notes])


def _cells(row: Row) -> list[str]:
    figure, ratio = _number(row.figure), "" if row.ratio is None else f"{row.ratio:.2f}"
    if row.is_met is False:
        figure, ratio = (f"**{figure}**", ratio) if row.under else (figure, f"**{ratio}**")
    verdict = {True: ": met", False: ": missed", None: ""}[row.is_met]
    median = _number(row.baseline.percentile(50)) if row.baseline.samples else ""
    return [
        f"{row.title}, {row.space.unit}",
        f"{len(row.space.samples):,}",
        figure,
        _p99(row.space),
        row.baseline_name or "",
        "not measured" if row.note else median,
        _p99(row.baseline),
        ratio,
        f"{row.target}{verdict}" if row.target else "",
    ]


def _p99(series: Series) -> str:
    return _number(series.percentile(99)) if len(series.samples) >= _MIN_SAMPLES_FOR_P99 else ""


def _number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
