"""Commands for network policies and the audit log."""

import time
from typing import TYPE_CHECKING, Annotated

import typer

from space.cli import options, policies
from space.cli.lookup import id_of
from space.cli.output import json_of, print_json
from space.cli.sandboxes import One, OneOrAll, open_client
from space.model.text import printable

if TYPE_CHECKING:
    from space.client import EgressEvent

app = typer.Typer(name="egress", help="What sandboxes may reach, and what they did.", no_args_is_help=True)

_FOLLOW_INTERVAL_S = 0.5
_PAGE = 1000


@app.command()
def show(sandbox: One) -> None:
    """Print a sandbox's policy as JSON."""
    from space.client import Sandbox, policy

    with open_client() as client:
        print_json(Sandbox(id_of(sandbox), client).network_policy() or policy())


@app.command("set")
def replace(
    sandbox: One,
    allow: options.Allow = None,
    deny: options.Deny = None,
    profile: options.Profile = None,
    secret: options.Secret = None,
    policy_file: options.PolicyFile = None,
) -> None:
    """Replace a sandbox's policy, and cut the connections that it forbids. With no options, allow nothing."""
    from space.client import Sandbox, policy

    wanted = policies.policy_from(allow, deny, profile, secret, policy_file)
    with open_client() as client:
        Sandbox(id_of(sandbox), client).set_network_policy(policy() if wanted is None else wanted)


@app.command()
def suggest(sandbox: One) -> None:
    """Print a sandbox's policy plus what it was denied. The guest chose those names: review them."""
    from space.client import Sandbox

    with open_client() as client:
        print_json(Sandbox(id_of(sandbox), client).suggest_network_policy())


@app.command()
def log(
    sandbox: OneOrAll = None,
    denied: Annotated[bool, typer.Option("--denied", help="Only denials.")] = False,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new ones.")] = False,
    as_json: options.JsonLines = False,
) -> None:
    """Print the gateway's decisions, oldest first."""
    sandbox_id, after = sandbox and id_of(sandbox), 0
    with open_client() as client:
        while True:
            events = client.egress_events(
                sandbox_id, decision="deny" if denied else None, after=after, limit=_PAGE
            )
            for event in events:
                print(json_of(event) if as_json else _line(event, with_sandbox=not sandbox), flush=True)
                after = event.id
            if len(events) < _PAGE:
                if not follow:
                    return
                time.sleep(_FOLLOW_INTERVAL_S)


@app.command()
def profiles(as_json: options.Json = False) -> None:
    """List the operator's named allow lists."""
    with open_client() as client:
        listed = client.egress_profiles()
    if as_json:
        print_json(listed)
        return
    for name, entries in listed.items():
        hosts = [(next(iter(entry.values())), entry.get("ports")) for entry in entries]
        print(
            f"{name}:", *(f"{host}:{','.join(map(str, ports))}" if ports else host for host, ports in hosts)
        )


def _line(event: "EgressEvent", *, with_sandbox: bool) -> str:
    words = [f"{event.at.astimezone():%Y-%m-%d %H:%M:%S}", event.sandbox_id if with_sandbox else None]
    words += [f"{event.decision:5}", f"{event.kind:4}", event.destination, event.method, event.path]
    words += [
        f"with {', '.join(event.secrets)}" if event.secrets else None,
        f"x{event.count}" if event.count > 1 else None,
    ]
    return printable(f"{' '.join(filter(None, words))}: {event.reason}", 4000)
