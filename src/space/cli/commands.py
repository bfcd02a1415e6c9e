"""Commands that run a command."""

import os
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from space.cli import options, policies
from space.cli.local_server import ensure_server
from space.cli.sandboxes import SANDBOX_HELP, id_of

if TYPE_CHECKING:
    from space.client.options import CommandOptions

app = typer.Typer()

# The best that the template has, or else the agent's own.
_SHELL = [
    "/.space/bin/busybox",
    "sh",
    "-c",
    'for s in /bin/bash /bin/sh; do [ -x $s ] && exec $s; done; exec "$0" sh',
    "/.space/bin/busybox",
]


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
Cwd = Annotated[
    str | None, typer.Option("--cwd", "-w", help="By default the template's, or the user's home.")
]
Tty = Annotated[bool, typer.Option("--tty", help="Run it on a terminal.")]
NoStdin = Annotated[bool, typer.Option("--no-stdin", "-n", help="Give it no input, and read none.")]
Timeout = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Kill it after 30s, 5m, ... and exit with 124.")
]


@app.command(cls=_Wrapper)
def run(
    command: Argv,
    template: options.Template = None,
    image: options.Image = None,
    pull: options.Pull = None,
    runtime: options.Runtime = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    volume: options.Volume = None,
    allow: policies.Allow = None,
    deny: policies.Deny = None,
    profile: policies.Profile = None,
    secret: policies.Secret = None,
    policy_file: policies.PolicyFile = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    cwd: Cwd = None,
    user: options.User = None,
    timeout: Timeout = None,
    tty: Tty = False,
    no_stdin: NoStdin = False,
    yes: options.Yes = False,
) -> None:
    """Run one command in a fresh sandbox. Starts the local server if none is configured."""
    from space.cli import foreground

    sandbox_options = options.sandbox_options(runtime, vcpu, memory, disk)
    sandbox_options.update(options.image_options(image, pull, template))
    sandbox_options["network_policy"] = policies.policy_from(allow, deny, profile, secret, policy_file)
    sandbox_options["volumes"] = options.volumes(volume)
    command_options = _command_options(options.variables(env, env_file), cwd, user, timeout, tty, no_stdin)
    ensure_server(yes)
    raise typer.Exit(foreground.in_fresh_sandbox(template, sandbox_options, command, command_options))


@app.command("exec", cls=_Wrapper)
def execute(
    sandbox: Annotated[str, typer.Argument(help=SANDBOX_HELP)],
    command: Argv,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    cwd: Cwd = None,
    user: options.User = None,
    timeout: Timeout = None,
    tty: Tty = False,
    no_stdin: NoStdin = False,
) -> None:
    """Run a command in a sandbox."""
    from space.cli import foreground

    command_options = _command_options(options.variables(env, env_file), cwd, user, timeout, tty, no_stdin)
    raise typer.Exit(foreground.in_sandbox(id_of(sandbox), command, command_options))


@app.command()
def shell(
    sandbox: Annotated[str | None, typer.Argument(help=f"{SANDBOX_HELP} By default, a fresh one.")] = None,
    template: Annotated[str | None, typer.Option("--template", "-t", help="For a fresh sandbox.")] = None,
    image: options.Image = None,
    pull: options.Pull = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    cwd: Cwd = None,
    user: options.User = None,
    yes: options.Yes = False,
) -> None:
    """Open a shell. As with ssh, `~.` at the start of a line hangs up."""
    from space.cli import foreground

    if sandbox and (template or image):
        raise typer.BadParameter(
            "it cannot go with a sandbox", param_hint="--template" if template else "--image"
        )
    sandbox_options = options.image_options(image, pull, template)
    command_options = _command_options(options.variables(env, env_file), cwd, user, None, os.isatty(0), False)
    if sandbox:
        raise typer.Exit(foreground.in_sandbox(id_of(sandbox), _SHELL, command_options))
    ensure_server(yes)
    raise typer.Exit(foreground.in_fresh_sandbox(template or None, sandbox_options, _SHELL, command_options))


def _command_options(
    env: dict[str, str], cwd: str | None, user: str | None, timeout: str | None, tty: bool, no_stdin: bool
) -> "CommandOptions":
    from space.cli import keyboard

    if tty and "TERM" in os.environ:
        env = {"TERM": os.environ["TERM"]} | env
    return {
        "env": env,
        "cwd": cwd,
        "user": user,
        "timeout": options.seconds(timeout),
        "stdin": not no_stdin and keyboard.has_input(),
        "pty": keyboard.size() if tty else None,
    }
