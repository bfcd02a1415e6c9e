"""The benchmark's command."""

import signal
from typing import Annotated

import typer

from space.cli.options import Json, Yes, mebibytes, require_local
from space.cli.output import print_json, print_table

app = typer.Typer()


@app.command()
def bench(
    runtime: Annotated[str | None, typer.Option(help="By default, the best that works here.")] = None,
    samples: Annotated[int, typer.Option(min=1, max=1000, help="How often each create is timed.")] = 20,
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
    as_json: Json = False,
    yes: Yes = False,
    crowd: Annotated[
        int, typer.Option(min=2, max=1000, help="How many sandboxes to keep at once; each takes 50 MiB.")
    ] = 100,
) -> None:
    """Measure this host, each figure beside the bare runtime's and runc's. It takes a few minutes."""
    from space.bench.run import benchmark
    from space.host.terminal import Terminal
    from space.settings import load_settings

    require_local()
    sizes_mib = [mebibytes(size, "--memory") or 0 for size in memory or ("256", "2560")]
    transfers_mib = [max(mebibytes(size, "--transfer") or 0, 1) for size in transfer or ("100", "1024")]
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the scratch server is taken down.
    report = benchmark(
        load_settings(runtime=runtime), Terminal(assume_yes=yes), samples, sizes_mib, transfers_mib, crowd
    )
    if as_json:
        print_json(report.to_json())
    else:
        print(
            "{runtime} {version}, accelerator {accelerator} ({isolation}); {shape}; {host}\n".format(
                **report.conditions
            )
        )
        print_table(report.to_table())
