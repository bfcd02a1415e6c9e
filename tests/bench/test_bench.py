import json

import pytest

from space.bench.report import Report, Row, Series


def test_percentiles_count_from_the_good_end():
    samples = list(range(1, 101))
    assert [Series("ms", samples).percentile(percent) for percent in (50, 90, 99)] == [50.5, 90, 99]
    assert Series("MiB/s", samples).percentile(99) == 2
    assert Series("ms", [100, 900]).percentile(50) == 500


def test_a_missed_target_is_reported_as_missed():
    rows = [
        Row("slow", Series("ms", [16]), Series("ms", [10]), most_of_bare=1.5),
        Row("quick", Series("ms", [20]), Series("ms", [10]), most_of_runc=0.5),
        Row("large", Series("MB", [30]), Series("MB"), under=30),
        Row("thin", Series("MiB/s", [4]), Series("MiB/s", [10]), least_of_bare=0.5),
    ]
    verdicts = [row[-1] for row in Report({}, Series("ms", [40]), rows).to_table()[1:5]]
    assert verdicts == [
        "at most 1.5 of bare: MISSED",
        "at most 0.5 of runc: met",
        "under 30 MB: MISSED",
        "at least 0.5 of bare: MISSED",
    ]


@pytest.mark.slow
def test_every_measure_stands_beside_its_floor(own_server):
    report = json.loads(
        own_server.cli(
            "bench", "--json", "--samples", "1", "--memory", "256", "--transfer", "20", "--crowd", "2"
        ).stdout
    )
    assert report["runtime"]
    assert report["accelerator"]
    assert report["runc_run_true"]["p50"] > 0
    assert len(report["measures"]) == 24
    assert all(row["space"]["p99"] > 0 or "growth" in name for name, row in report["measures"].items())
    assert sum(row["bare"]["p99"] > 0 for row in report["measures"].values() if row["bare"]) == 17
    assert list(own_server.installation.data_dir.iterdir()) == []
