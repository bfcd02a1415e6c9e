"""Commands that manage sandboxes."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli import mounts, options, policies, values
from space.cli.local_server import ensure_server
from space.cli.lookup import id_of, snapshot_id_of
from space.cli.output import local_time, print_json, print_list
from space.client import signals
from space.model.errors import FailedPrecondition, InvalidRequest, NotFound
from space.model.idle import IdleAction
from space.model.text import printable

if TYPE_CHECKING:
    from space.client import Client, Sandbox

app = typer.Typer()

SANDBOX_HELP = "Its id or its name."
One = Annotated[str, typer.Argument(metavar="SANDBOX", help=SANDBOX_HELP)]
OneOrAll = Annotated[str | None, typer.Argument(help=f"{SANDBOX_HELP} By default, all.")]


@app.command()
def create(
    template: options.Template = None,
    image: options.Image = None,
    pull: options.Pull = None,
    name: Annotated[
        str | None, typer.Option(help="Unique in the project; other commands accept it in place of the id.")
    ] = None,
    runtime: options.Runtime = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    profile: options.Profile = None,
    secret: options.Secret = None,
    policy_file: options.PolicyFile = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    volume: options.Volume = None,
    metadata: options.Metadata = None,
    snapshot: Annotated[
        str | None, typer.Option(help="Run on from this snapshot, by its id or name.")
    ] = None,
    count: Annotated[
        int | None,
        typer.Option("--count", "-n", help="Create this many. Several are named NAME-1 and so on."),
    ] = None,
    idle_timeout: Annotated[
        str | None, typer.Option(metavar="DURATION", help="If given, using it also wakes it.  [default: 6h]")
    ] = None,
    idle_action: Annotated[
        IdleAction | None, typer.Option(case_sensitive=False, help="[default: suspend]")
    ] = None,
    max_lifetime: Annotated[
        str | None, typer.Option(metavar="DURATION", help="Delete it after this long, even if it is busy.")
    ] = None,
    queue: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Wait this long for room on a full host; 0 fails at once.  [default: the server's]",
        ),
    ] = None,
    as_json: options.Json = False,
    yes: options.Yes = False,
) -> None:
    """Create a sandbox and print its id."""
    sandbox_options = values.sandbox_options(runtime, vcpu, memory, disk)
    sandbox_options.update(values.image_options(image, pull, template, snapshot))
    sandbox_options["network_policy"] = policies.policy_from(allow, deny, profile, secret, policy_file)
    sandbox_options["name"] = name
    sandbox_options["env"] = values.variables(env, env_file)
    sandbox_options.update(mounts.mount_options(volume))
    sandbox_options["metadata"] = values.pairs(metadata)
    sandbox_options["idle_timeout"] = values.seconds(idle_timeout, "--idle-timeout")
    sandbox_options["idle_action"] = idle_action.value if idle_action else None
    sandbox_options["max_lifetime"] = values.seconds(max_lifetime, "--max-lifetime")
    sandbox_options["queue_timeout"] = values.seconds(queue, "--queue", may_be_zero=True)
    ensure_server(yes)
    sandbox_options["snapshot"] = None if snapshot is None else snapshot_id_of(snapshot)
    with open_client() as client, undoing_if_terminated():
        made = (
            [client.create(template, **sandbox_options)]
            if count is None
            else client.create_many(count, template, **sandbox_options)
        )
        if as_json:
            print_json(made[0].info() if count is None else [sandbox.info() for sandbox in made])
        else:
            print("\n".join(sandbox.id for sandbox in made))


@app.command()
def ls(
    state: Annotated[
        list[str] | None, typer.Option(help="Only those in this state; may be repeated.")
    ] = None,
    metadata: options.Metadata = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")] = False,
    as_json: options.Json = False,
) -> None:
    """List sandboxes, newest first."""
    with open_client() as client:
        listed = client.list(state=state, metadata=values.pairs(metadata))
    if quiet and not as_json:
        print("".join(f"{info.id}\n" for info in listed), end="")
        return
    rows = [
        (info.id, info.state, info.template, info.isolation, local_time(info.created_at), info.name or "")
        for info in listed
    ]
    print_list(listed, as_json, ("ID", "STATE", "TEMPLATE", "ISOLATION", "CREATED", "NAME"), rows)


@app.command()
def rename(sandbox: One, name: Annotated[str, typer.Argument(help="An empty one removes the name.")]) -> None:
    """Change a sandbox's name."""
    connected(sandbox).rename(name)


@app.command()
def rm(
    sandboxes: Annotated[list[str] | None, typer.Argument(metavar="SANDBOX...", help=SANDBOX_HELP)] = None,
    force: Annotated[
        bool, typer.Option("--force", "-f", help="A sandbox that does not exist is no error.")
    ] = False,
    metadata: options.Metadata = None,
) -> None:
    """Delete sandboxes, by name or by metadata. Exits with 1 if any could not be found."""
    from space.client import Sandbox

    if bool(sandboxes) == bool(metadata):
        raise typer.BadParameter("give sandboxes or --metadata, one of the two")
    failed = False
    with open_client() as client:
        for deleted in client.delete_many(metadata=values.pairs(metadata)) if metadata else ():
            print(deleted)
        for named in sandboxes or ():
            try:
                Sandbox(id_of(named), client).delete()
            except (NotFound, InvalidRequest, FailedPrecondition) as error:
                if not force or not isinstance(error, NotFound):
                    typer.echo(f"space: {printable(error.message)}", err=True)
                    failed = True
    raise typer.Exit(int(failed))


def open_client() -> "Client":
    from space.client import Client

    _report_queueing()
    return Client()


def connected(sandbox: str) -> "Sandbox":
    from space.client import Sandbox

    _report_queueing()
    return Sandbox.connect(id_of(sandbox))


@contextmanager
def undoing_if_terminated() -> Iterator[None]:
    """Treats SIGTERM and SIGHUP as Ctrl-C, at which the SDK deletes the sandboxes that it is waiting for."""
    with ExitStack() as handlers:
        for number in signals.to_handle("SIGTERM", "SIGHUP"):
            handlers.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield


def _report_queueing() -> None:
    from space.client.sandboxes import ON_QUEUED

    ON_QUEUED.set(lambda message: typer.echo(f"space: {printable(message)}", err=True))
