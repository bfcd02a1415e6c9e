"""An operator's commands for egress profiles."""

from typing import Annotated

import typer

from space.cli import egress, policies
from space.cli.admin import server

app = typer.Typer(name="profiles", help="Named allow lists, for `--profile`.", no_args_is_help=True)
app.command("list")(egress.profiles)


@app.command("set")
def set_profile(
    name: str, allow: Annotated[list[str], typer.Argument(help="Each a name, *.name, address or range.")]
) -> None:
    """Store a profile. It takes effect at once, in running sandboxes too."""
    server.call("PUT", "egress-profiles", name, body={"allow": policies.split(allow)})


@app.command()
def delete(name: str) -> None:
    """Delete a profile. The sandboxes that name it lose what it allowed."""
    server.call("DELETE", "egress-profiles", name)
