"""Measurements, and how they are shown."""

import math
from dataclasses import dataclass, field
from typing import Any

PERCENTILES = (50, 90, 99)


@dataclass
class Series:
    unit: str
    samples: list[float] = field(default_factory=list)

    def percentile(self, percent: int) -> float:
        """By nearest rank, counted from the good end: p99 is always the bad case."""
        ordered = sorted(self.samples, reverse=self.unit.endswith("/s"))
        return ordered[math.ceil(len(ordered) * percent / 100) - 1]

    def to_json(self) -> dict[str, Any]:
        figures = {f"p{percent}": round(self.percentile(percent), 2) for percent in PERCENTILES}
        return {"unit": self.unit, "samples": len(self.samples), **figures}


@dataclass
class Row:
    name: str
    space: Series
    bare: Series
    """The runtime doing the same with no Space around it."""
    most_of_bare: float | None = None
    most_of_runc: float | None = None


@dataclass(frozen=True)
class Report:
    conditions: dict[str, Any]
    runc: Series
    rows: list[Row]

    def to_json(self) -> dict[str, Any]:
        measures = {row.name: self._row_to_json(row) for row in self.rows}
        return {**self.conditions, "runc_run_true": self.runc.to_json(), "measures": measures}

    def to_table(self) -> list[list[str]]:
        table = [
            [
                "MEASURE",
                "UNIT",
                "N",
                "P50",
                "P90",
                "P99",
                "BARE P50",
                "P90",
                "P99",
                "/BARE",
                "/RUNC",
                "TARGET",
            ]
        ]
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
        median = row.space.percentile(50)
        to_bare, to_runc = median / row.bare.percentile(50), median / self.runc.percentile(50)
        target = None
        if row.most_of_bare:
            target = {"text": f"at most {row.most_of_bare} of bare", "met": to_bare <= row.most_of_bare}
        elif row.most_of_runc:
            target = {"text": f"at most {row.most_of_runc} of runc", "met": to_runc <= row.most_of_runc}
        return {
            "space": row.space.to_json(),
            "bare": row.bare.to_json(),
            "ratio_to_bare": round(to_bare, 3),
            "ratio_to_runc": round(to_runc, 3) if row.space.unit == self.runc.unit else None,
            "target": target,
        }


def _heading(name: str, series: Series) -> list[str]:
    return [name.replace("_", " "), series.unit, str(len(series.samples))]


def _figures(series: Series) -> list[str]:
    return [f"{series.percentile(percent):.1f}" for percent in PERCENTILES]
