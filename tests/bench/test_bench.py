import json
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from space.bench import command_line, scale
from space.bench.containers import Podman
from space.bench.report import Conditions, Report, Row, Series
from space.bench.timing import in_turns
from space.linux import commands
from tests.harness import host

ROOT = Path(__file__).resolve().parents[2]
CONDITIONS = Conditions("gvisor", "1", "systrap", "userspace-kernel", "1 vCPU", "2 cores", None)

# Each measure's baseline and target.
MEASURES = {
    "create_from_pool": ("runc", "at most 0.25"),
    "create_from_pool_p90": ("runc", "at most 0.5"),
    "create_to_first_output": ("runc", "at most 1"),
    "echo_as_root": ("runc", "at most 0.4"),
    "echo_as_user": ("runc", "at most 0.4"),
    "write_1_KiB": ("runc", "at most 0.15"),
    "read_1_KiB": ("runc", "at most 0.15"),
    "command_round_trip": ("the agent alone", "at most 1.2"),
    "space_exec_true": ("podman exec", "at most 1"),
    "space_run_true": ("podman run --rm", "at most 1"),
    "output_to_the_agents": ("the agent alone", "at least 0.8"),
    "upload_of_20_MiB": ("dd", "at least 0.7"),
    "download_of_20_MiB": ("dd", "at least 0.7"),
    "api_growth_at_20_MiB": (None, "under 32 MiB"),
    "fork_with_12_MiB_of_files": ("a fork with none", "at most 1.5"),
    "work_compute_to_podman": ("podman", None),
    "work_compute_to_runsc": ("runsc", None),
    "echo_as_root_in_2_at_once": ("runc", None),
    "echo_as_user_in_2_at_once": ("runc", None),
    "write_1_KiB_in_2_at_once": ("runc", None),
    "read_1_KiB_in_2_at_once": ("runc", None),
    "cold_boot": ("bare boot", None),
    "create_by_restore": ("bare restore", "at most 1.25"),
    "idle_with_a_full_pool": (None, "under 1 % core"),
    "create_run_delete": ("bare", "at least 0.8"),
    "1_creates_at_once": ("bare", "at least 0.8"),
    "memory_each_of_2": ("bare", "at most 1.2"),
    "create_at_1": (None, None),
    "memory_growth_at_1": (None, None),
    "idle_at_1": (None, None),
    "first_answer_at_1": (None, None),
    "sandboxes_that_answer": ("those asked for", "at least 1"),
    "memory_promised": ("the host's", "at least 4"),
    "host_memory_growth": (None, None),
    "idle_with_a_process": (None, None),
    "delete": (None, None),
    "pause_at_256_MiB": (None, None),
    "wake_from_pause_at_256_MiB": (None, None),
    "suspend_at_256_MiB": (None, None),
    "wake_at_256_MiB": ("bare restore", "at most 1.25"),
    "stored_after_10_MB_at_256_MiB": (None, "under 30 MB"),
    "first_reader": (None, None),
    "further_reader": ("a reader of 1 MiB", "at most 1.25"),
    "ten_readers_disk": ("the first reader", "at most 1.5"),
    "fork_of_1_at_256_MiB": (None, None),
    "fork_of_10_at_256_MiB": ("a fork of 1", "at most 5"),
    "rollback_at_256_MiB": ("bare restore", None),
    "second_image": ("the first image", "at most 0.4"),
    "second_image_disk": ("the first image", "under 60 MB"),
    "1_tasks": ("podman", "at most 1.5"),
    "1_tasks_disk": ("podman", None),
    "2_tasks": ("podman", "at most 1.5"),
    "2_tasks_disk": ("podman", None),
    "2_tasks_to_1": ("1 of them", "at most 2.0"),
    "2_tasks_memory_to_1": ("1 of them", "at most 2.0"),
}


def report_of(*rows):
    return Report(CONDITIONS, Series("ms", [40]), {"Calls": list(rows)})


def cells(report):
    lines = [line for line in report.to_markdown().splitlines() if line.startswith("|")]
    headings, _, *body = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, line, strict=True)) for line in body]


def test_percentiles_count_from_the_good_end():
    samples = list(range(1, 101))
    assert [Series("ms", samples).percentile(percent) for percent in (50, 90, 99)] == [50.5, 90, 99]
    assert Series("MiB/s", samples).percentile(99) == 2
    assert Series("ms", [100, 900]).percentile(50) == 500


def test_a_missed_target_is_reported_as_missed():
    report = report_of(
        Row("slow", "Slow", Series("ms", [16]), Series("ms", [10]), "bare", max_ratio=1.5),
        Row("quick", "Quick", Series("ms", [10]), Series("ms", [20]), "runc", max_ratio=0.5),
        Row("large", "Large", Series("MB", [30]), under=30),
        Row("thin", "Thin", Series("MiB/s", [4]), Series("MiB/s", [10]), "dd", min_ratio=0.5),
    )
    assert [(row["Space"], row["Ratio"], row["Target"]) for row in cells(report)] == [
        ("16.0", "**1.60**", "at most 1.5: missed"),
        ("10.0", "0.50", "at most 0.5: met"),
        ("**30.0**", "", "under 30 MB: missed"),
        ("4.00", "**0.40**", "at least 0.5: missed"),
    ]
    measures = report.to_json()["measures"].values()
    assert [row["target"]["met"] for row in measures] == [False, True, False, False]
    assert [row["ratio_to_runc"] for row in measures] == [0.4, 0.5, None, None]


def test_a_table_gives_p99_only_from_enough_samples():
    rows = [Row(str(count), "Call", Series("ms", list(range(1, count + 1)))) for count in (99, 100)]
    assert [row["p99"] for row in cells(report_of(*rows))] == ["", "99.0"]


def test_each_count_of_sandboxes_is_compared_with_the_one_before():
    steps = [
        [
            Row(f"{key}{count}", key, Series("ms", [ms]), baseline_name=str(count), max_ratio=1.2)
            for key in "ab"
        ]
        for count, ms in ((10, 5), (100, 5), (400, 10))
    ]
    rows = [(row.key, row.baseline_name, row.ratio, row.is_met) for row in scale.with_growth(steps)]
    assert rows[:3] == [("a10", None, None, None), ("a100", "10", 1, True), ("a400", "100", 2, False)]
    assert [key for key, *_ in rows[3:]] == ["b10", "b100", "b400"]


def test_without_podman_a_row_says_so_and_has_no_verdict(monkeypatch, tmp_path):
    monkeypatch.setattr(commands, "PATH", str(tmp_path / "empty"))
    podman = Podman(tmp_path / "podman", tmp_path / "run", tmp_path / "root")
    note = podman.problem()
    podman.close()
    report = report_of(Row("run", "Run", Series("ms", [9]), baseline_name="podman", note=note, max_ratio=1))
    assert [(row["Its median"], row["Target"]) for row in cells(report)] == [("not measured", "at most 1")]
    assert report.to_markdown().endswith("\n\nNot measured: podman is not installed")
    assert report.to_json()["measures"]["run"]["target"]["met"] is None
    assert Podman.version() is None


def test_every_round_has_every_contender_and_each_follows_all_the_others():
    order = list(in_turns("abcde", 100))
    assert all(sorted(order[start : start + 5]) == list("abcde") for start in range(0, 500, 5))
    assert {before for before, each in pairwise(order) if each == "a"} >= set("bcde")


def test_the_command_line_is_timed_through_what_its_users_run(monkeypatch, tmp_path):
    monkeypatch.setattr(command_line.sysconfig, "get_path", lambda _: str(tmp_path))
    monkeypatch.setattr(sys, "prefix", str(ROOT / ".venv"))
    assert [Path(word).resolve() for word in command_line.launcher()] == [ROOT / "bin/space"]
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert command_line.launcher() == [sys.executable, "-P", "-m", "space"]
    (tmp_path / "space").touch()
    assert command_line.launcher() == [str(tmp_path / "space")]


def bench(server, options):
    report = json.loads(server.cli("bench", "--json", "--samples=1", *options.split()).stdout)
    assert list(server.installation.data_dir.iterdir()) == []
    assert host.processes_that_mention(f"{server.installation.data_dir}/") == {}
    for name, row in report["measures"].items():
        assert row["space"]["p99"] > 0 or "growth" in name or name.endswith("_disk")
        if (row["baseline"] or "").startswith("podman") and not commands.find("podman"):
            assert (row["bare"], row["note"]) == (None, "podman is not installed")
        elif row["baseline"]:
            assert row["note"] is None
            assert row["bare"]["p99"] > 0 or name.endswith("_disk")
    return report


@pytest.mark.exhaustive
def test_every_measure_has_its_baseline_and_target(own_server):
    sizes = "--memory=256 --transfer=20 --fork-files=12 --work=compute --crowd=2 --sandboxes=1"
    sizes += " --tasks=2 --image-base=4 --volume-files=4"
    report = bench(own_server, sizes)
    assert report["runtime"]
    assert report["accelerator"]
    assert report["runc_run_true"]["p50"] > 0
    assert {
        name: (row["baseline"], row["target"] and row["target"]["text"].partition(" of ")[0])
        for name, row in report["measures"].items()
    } == MEASURES


@pytest.mark.exhaustive
def test_one_section_runs_alone_with_all_its_work(own_server):
    assert set(bench(own_server, "--only=work")["measures"]) == {
        f"work_{workload}_to_{engine}"
        for workload in ("tests", "git", "programs", "compute")
        for engine in ("podman", "runsc")
    }
