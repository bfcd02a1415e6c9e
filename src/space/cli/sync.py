"""The command that syncs a sandbox's directories."""

import time
from typing import Annotated

import typer

from space.cli.lookup import id_of, open_http
from space.cli.sandboxes import One
from space.client.sync.location import is_synced
from space.model.errors import InvalidRequest
from space.model.text import printable

app = typer.Typer()


@app.command()
def sync(
    sandbox: One,
    watch: Annotated[bool, typer.Option("--watch", help="Go on until interrupted.")] = False,
    forget: Annotated[
        bool, typer.Option("--forget", help="Stop syncing this sandbox, and copy nothing.")
    ] = False,
) -> None:
    """Sync the directories that `-v` could not mount live. Exits with 1 if a change is left behind."""
    from space.cli.syncing import pause_after
    from space.client.sync import records
    from space.client.sync import sandbox as syncing
    from space.client.transport import finish

    if watch and forget:
        raise typer.BadParameter("it cannot go with --watch", param_hint="--forget")
    if not is_synced(sandbox_id := id_of(sandbox)):
        raise InvalidRequest(f"this user and machine sync no directory with {printable(sandbox)}")
    if forget:
        records.forget(sandbox_id)
        return
    with open_http() as http:
        while is_synced(sandbox_id):
            began = time.monotonic()
            reports = finish(syncing.sync(http, sandbox_id, is_thorough=not watch))
            for report in reports:
                syncing.warn_of(report)
                if report.uploaded or report.downloaded or not watch:
                    counts = f"{report.uploaded} to the sandbox, {report.downloaded} from it"
                    print(printable(f"{report.local_path}: {counts}", 5000), flush=True)
            if not watch:
                raise typer.Exit(int(any(each.not_uploaded or each.not_downloaded for each in reports)))
            time.sleep(pause_after(began))
