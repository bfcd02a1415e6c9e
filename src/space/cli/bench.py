"""The benchmark's command."""

import signal
from typing import Annotated

import typer

from space.bench.plan import Plan, Section, Workload
from space.cli.options import Json, Yes, require_local
from space.cli.output import print_json
from space.cli.values import mebibytes

app = typer.Typer()


@app.command()
def bench(
    runtime: Annotated[str | None, typer.Option(help="By default, the best that works here.")] = None,
    only: Annotated[
        list[Section] | None, typer.Option(help="A section to measure; may be repeated.  [default: all]")
    ] = None,
    samples: Annotated[
        int, typer.Option(min=1, max=1000, help="How often a create is timed. Other counts follow it.")
    ] = 20,
    memory: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE", help="Where to measure the lifecycle; may be repeated.  [default: 256, 2560]"
        ),
    ] = None,
    transfer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SIZE", help="A file to move in and out; may be repeated.  [default: 100, 1024]"
        ),
    ] = None,
    fork_files: Annotated[
        str, typer.Option(metavar="SIZE", help="The files of the sandbox that is forked.")
    ] = "500",
    work: Annotated[
        list[Workload] | None, typer.Option(help="Work to time inside; may be repeated.  [default: all]")
    ] = None,
    as_json: Json = False,
    yes: Yes = False,
    crowd: Annotated[
        int, typer.Option(min=2, max=1000, help="How many sandboxes to keep at once; each takes 50 MiB.")
    ] = 100,
    sandboxes: Annotated[
        int,
        typer.Option(min=1, max=10_000, help="How many idle sandboxes to keep, if the host has the memory."),
    ] = 400,
    tasks: Annotated[
        int, typer.Option(min=2, max=1000, help="How many tasks to run, each on its own image.")
    ] = 100,
    image_base: Annotated[
        str, typer.Option(metavar="SIZE", help="The base layer of those images; each adds a twentieth.")
    ] = "200",
    volume_files: Annotated[
        str, typer.Option(metavar="SIZE", help="The files of the volume that ten sandboxes read.")
    ] = "200",
) -> None:
    """Measure this host, beside runc, podman and the bare runtime. All sections take about 20 minutes."""
    from space.bench.run import benchmark
    from space.host.terminal import Terminal
    from space.settings import load_settings

    require_local()
    plan = Plan(
        sections=[section for section in Section if not only or section in only],
        samples=samples,
        memory_mib=[mebibytes(size, "--memory") or 0 for size in memory or ("256", "2560")],
        transfers_mib=[max(mebibytes(size, "--transfer") or 0, 1) for size in transfer or ("100", "1024")],
        fork_files_mib=mebibytes(fork_files, "--fork-files") or 0,
        workloads=[workload for workload in Workload if not work or workload in work],
        crowd=crowd,
        tasks=tasks,
        image_base_mib=max(mebibytes(image_base, "--image-base") or 0, 4),
        sandboxes=sandboxes,
        volume_files_mib=max(mebibytes(volume_files, "--volume-files") or 0, 4),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch server is taken down.
    report = benchmark(load_settings(runtime=runtime), Terminal(assume_yes=yes), plan)
    if as_json:
        print_json(report.to_json())
    else:
        print(report.to_markdown())
