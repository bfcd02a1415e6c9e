"""Commands that run a command."""

from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from space.cli import options, policies
from space.cli.sandboxes import SANDBOX_HELP, id_of
from space.model.template import DEFAULT_TEMPLATE

if TYPE_CHECKING:
    from space.client.values import CommandOptions

app = typer.Typer()


class _Wrapper(TyperCommand):
    """Options after the program's name are the program's, with or without `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        valued = {
            name
            for option in self.params
            if isinstance(option, TyperOption) and not option.is_flag
            for name in option.opts
        }
        operands = sum(not isinstance(parameter, TyperOption) for parameter in self.params)
        words = iter(enumerate(args))
        for position, word in words:
            if word == "--":
                break
            if word in valued:
                next(words, None)
            elif not word.startswith("-") and not (operands := operands - 1):
                args.insert(position, "--")
                break
        return super().parse_args(ctx, args)


Argv = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="No shell is implied.")]
Cwd = Annotated[str | None, typer.Option("--cwd", "-w", help="By default, the user's home.")]
User = Annotated[str | None, typer.Option("--user", "-u", help="By default, the template's.")]
Timeout = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Kill it after 30s, 5m, ... and exit with 124.")
]


@app.command(cls=_Wrapper)
def run(
    command: Argv,
    template: options.Template = DEFAULT_TEMPLATE,
    runtime: options.Runtime = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    allow: policies.Allow = None,
    deny: policies.Deny = None,
    profile: policies.Profile = None,
    secret: policies.Secret = None,
    policy_file: policies.PolicyFile = None,
    env: options.Env = None,
    cwd: Cwd = None,
    user: User = None,
    timeout: Timeout = None,
    yes: options.Yes = False,
) -> None:
    """Run one command in a fresh sandbox. Starts the local server if none is configured."""
    from space.cli import relay

    wanted = options.sandbox_options(runtime, vcpu, memory, disk)
    wanted["network_policy"] = policies.policy_from(allow, deny, profile, secret, policy_file)
    how = _command_options(env, cwd, user, timeout)
    options.ensure_server(yes)
    raise typer.Exit(relay.in_fresh_sandbox(template, wanted, command, how))


@app.command("exec", cls=_Wrapper)
def execute(
    sandbox: Annotated[str, typer.Argument(help=SANDBOX_HELP)],
    command: Argv,
    env: options.Env = None,
    cwd: Cwd = None,
    user: User = None,
    timeout: Timeout = None,
) -> None:
    """Run a command in a sandbox."""
    from space.cli import relay

    how = _command_options(env, cwd, user, timeout)
    raise typer.Exit(relay.in_sandbox(id_of(sandbox), command, how))


def _command_options(
    env: list[str] | None, cwd: str | None, user: str | None, timeout: str | None
) -> "CommandOptions":
    return {"env": options.variables(env), "cwd": cwd, "user": user, "timeout": options.seconds(timeout)}
