"""The root of an operator's commands."""

import typer

from space.cli import options, values
from space.cli.admin import builds, certificates, keys, login, nodes, organizations, pools, profiles, records

app = typer.Typer(name="admin", no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (
    login.app,
    login.contexts,
    nodes.app,
    certificates.app,
    certificates.authorities,
    pools.app,
    builds.app,
    profiles.app,
    organizations.app,
    organizations.projects,
    keys.app,
    records.app,
):
    app.add_typer(group)


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(context: options.Context = None) -> None:
    """Operate the server."""
    values.use_context(context)
