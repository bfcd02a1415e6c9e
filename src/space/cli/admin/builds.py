"""An operator's commands for template builds."""

from typing import Annotated

import typer

from space.cli import options, templates
from space.cli.admin import server
from space.cli.lookup import open_http
from space.model.ids import IdKind
from space.model.text import printable

app = typer.Typer(name="builds", help="Builds of your organization's templates.", no_args_is_help=True)
app.command("start")(templates.build)

_COLUMNS: server.Columns = {
    "ID": "id",
    "TEMPLATE": "template",
    "STATE": "state",
    "STARTED": "created_at",
    "ENDED": "completed_at",
    "NOTE": lambda build: build["error"]["message"] if build["error"] else "",
}


@app.command("list")
def list_builds(limit: Annotated[int, typer.Option(min=1)] = 50, as_json: options.Json = False) -> None:
    """List builds, newest first."""
    server.show(server.list_all("template-builds", limit), _COLUMNS, as_json)


@app.command()
def logs(build_id: str) -> None:
    """Print a build's log, and follow it to its end."""
    from space.client.build_log import follow
    from space.client.transport import finish

    def say(line: str) -> None:
        print(printable(line.expandtabs(), 10_000), flush=True)

    with open_http() as http:
        finish(follow(http, IdKind.BUILD.parse(build_id, "BUILD_ID"), say))


@app.command()
def cancel(build_id: str, as_json: options.Json = False) -> None:
    """Stop a build."""
    path = f"template-builds/{IdKind.BUILD.parse(build_id, 'BUILD_ID')}:cancel"
    server.show(server.call("POST", path), _COLUMNS, as_json)
