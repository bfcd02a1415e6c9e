"""Measurements, and how they are shown."""

import math
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

PERCENTILES = (50, 90, 99)
# Lets the last sample's clean-up finish, so that it is not charged to the next.
SETTLE_S = 0.1


@dataclass
class Series:
    unit: str
    samples: list[float] = field(default_factory=list)

    def percentile(self, percent: int) -> float:
        """By nearest rank, counted from the good end: p99 is always the bad case."""
        if percent == 50:  # By rank, it would be the better of two samples.
            return statistics.median(self.samples)
        ordered = sorted(self.samples, reverse=self.unit.endswith("/s"))
        return ordered[math.ceil(len(ordered) * percent / 100) - 1]

    def to_json(self) -> dict[str, Any]:
        figures = {f"p{percent}": round(self.percentile(percent), 2) for percent in PERCENTILES}
        return {"unit": self.unit, "samples": len(self.samples), **figures}


@contextmanager
def timed(series: Series) -> Iterator[None]:
    time.sleep(SETTLE_S)
    started = time.perf_counter()
    yield
    series.samples.append((time.perf_counter() - started) * 1000)


@dataclass
class Row:
    name: str
    space: Series
    bare: Series
    """The runtime doing the same with no Space around it. It has no samples where there is no such thing."""
    most_of_bare: float | None = None
    least_of_bare: float | None = None
    most_of_runc: float | None = None
    under: float | None = None
    baseline: str = "bare"
    """The name of what `bare` measures."""
    percent: int = 50
    """Which of Space's percentiles is compared with the baseline's median."""

    def as_rate(self, size_mib: int) -> "Row":
        """Converts the times that it took to move `size_mib` into rates."""
        space, bare = (
            Series("MiB/s", [size_mib / ms * 1000 for ms in side.samples]) for side in (self.space, self.bare)
        )
        return replace(self, space=space, bare=bare)


@dataclass(frozen=True)
class Report:
    conditions: dict[str, Any]
    runc: Series
    rows: list[Row]

    def to_json(self) -> dict[str, Any]:
        measures = {row.name: self._row_to_json(row) for row in self.rows}
        return {**self.conditions, "runc_run_true": self.runc.to_json(), "measures": measures}

    def to_table(self) -> list[list[str]]:
        figures = [f"P{percent}" for percent in PERCENTILES]
        table = [["MEASURE", "UNIT", "N", *figures, "BARE P50", *figures[1:], "/BARE", "/RUNC", "TARGET"]]
        for row in self.rows:
            found = self._row_to_json(row)
            ratios = [f"{found[key]:.2f}" if found[key] else "" for key in ("ratio_to_bare", "ratio_to_runc")]
            target = found["target"]
            verdict = f"{target['text']}: {'met' if target['met'] else 'MISSED'}" if target else ""
            table.append(
                [*_heading(row.name, row.space), *_figures(row.space), *_figures(row.bare), *ratios, verdict]
            )
        table.append([*_heading("runc run of true", self.runc), *_figures(self.runc), *[""] * 6])
        return table

    def _row_to_json(self, row: Row) -> dict[str, Any]:
        ours = row.space.percentile(row.percent)
        to_bare = ours / row.bare.percentile(50) if row.bare.samples else 0
        to_runc = ours / self.runc.percentile(50)
        target = None
        if row.most_of_bare:
            target = {
                "text": f"at most {row.most_of_bare} of {row.baseline}",
                "met": to_bare <= row.most_of_bare,
            }
        elif row.least_of_bare:
            target = {
                "text": f"at least {row.least_of_bare} of {row.baseline}",
                "met": to_bare >= row.least_of_bare,
            }
        elif row.most_of_runc:
            target = {"text": f"at most {row.most_of_runc} of runc", "met": to_runc <= row.most_of_runc}
        elif row.under:
            target = {"text": f"under {row.under} {row.space.unit}", "met": ours < row.under}
        return {
            "space": row.space.to_json(),
            "bare": row.bare.to_json() if row.bare.samples else None,
            "ratio_to_bare": round(to_bare, 3) or None,
            "ratio_to_runc": round(to_runc, 3) if row.space.unit == self.runc.unit else None,
            "target": target,
        }


def _heading(name: str, series: Series) -> list[str]:
    return [name.replace("_", " "), series.unit, str(len(series.samples))]


def _figures(series: Series) -> list[str]:
    return [f"{series.percentile(percent):.1f}" if series.samples else "" for percent in PERCENTILES]
