"""Commands that run a command. `quick_parser.py` lists the options of `run` and `exec` too."""

import os
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from space.cli import options
from space.cli.sandboxes import SANDBOX_HELP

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
            if word in ("-it", "-ti") and "-t" in valued:  # Docker's spelling, where `-t` is the template.
                args[position] = "--tty"
            elif word in valued:
                next(words, None)
            elif not word.startswith("-") and not (operands := operands - 1):
                args.insert(position, "--")
                break
        return super().parse_args(ctx, args)


Argv = Annotated[
    list[str],
    typer.Argument(metavar="-- COMMAND...", help="A program and its arguments, or with -c a string."),
]
Shell = Annotated[
    bool, typer.Option("--shell", "-c", help="Run the command, one string, under bash or else sh.")
]
Cwd = Annotated[
    str | None, typer.Option("--cwd", "-w", help="By default the template's, or the user's home.")
]
Tty = Annotated[bool, typer.Option("--tty", help="Run it on a terminal. `-it` works too.")]
Interactive = Annotated[
    bool, typer.Option("--interactive", "-i", help="Pass input to it, which is the default except with -d.")
]
NoStdin = Annotated[bool, typer.Option("--no-stdin", "-n", help="Give it no input, and read none.")]
Timeout = Annotated[
    str | None, typer.Option(metavar="DURATION", help="Kill it after 30s, 5m, ... and exit with 124.")
]


@app.command(cls=_Wrapper)
def run(
    command: Argv,
    shell: Shell = False,
    template: options.Template = None,
    image: options.Image = None,
    pull: options.Pull = None,
    runtime: options.Runtime = None,
    vcpu: options.Vcpu = None,
    memory: options.Memory = None,
    disk: options.Disk = None,
    volume: options.Volume = None,
    allow: options.Allow = None,
    deny: options.Deny = None,
    profile: options.Profile = None,
    secret: options.Secret = None,
    policy_file: options.PolicyFile = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    cwd: Cwd = None,
    user: options.User = None,
    timeout: Timeout = None,
    tty: Tty = False,
    interactive: Interactive = False,
    no_stdin: NoStdin = False,
    yes: options.Yes = False,
) -> None:
    """Run one command in a fresh sandbox. Starts the local server if none is configured."""
    _launch(**locals())


@app.command("exec", cls=_Wrapper)
def execute(
    sandbox: Annotated[str, typer.Argument(help=SANDBOX_HELP)],
    command: Argv,
    shell: Shell = False,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    cwd: Cwd = None,
    user: options.User = None,
    timeout: Timeout = None,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Run it on a terminal.")] = False,
    interactive: Interactive = False,
    no_stdin: NoStdin = False,
    detach: Annotated[
        bool, typer.Option("--detach", "-d", help="Leave it running, and print its id for `space logs`.")
    ] = False,
) -> None:
    """Run a command in a sandbox."""
    _launch(**locals())


@app.command()
def shell(
    sandbox: Annotated[str | None, typer.Argument(help=f"{SANDBOX_HELP} By default, a fresh one.")] = None,
    template: Annotated[str | None, typer.Option("--template", "-t", help="For a fresh sandbox.")] = None,
    image: options.Image = None,
    pull: options.Pull = None,
    volume: options.Volume = None,
    env: options.Env = None,
    env_file: options.EnvFile = None,
    cwd: Cwd = None,
    user: options.User = None,
    yes: options.Yes = False,
) -> None:
    """Open a shell. As with ssh, `~.` at the start of a line hangs up."""
    for option, given in (("--template", template), ("--image", image), ("--volume", volume)):
        if sandbox and given:
            raise typer.BadParameter("it cannot go with a sandbox", param_hint=option)
    _launch(
        command=_SHELL,
        sandbox=sandbox or None,
        template=template or None,
        image=image,
        pull=pull,
        volume=volume,
        env=env,
        env_file=env_file,
        cwd=cwd,
        user=user,
        tty=os.isatty(0),
        yes=yes,
    )


def _launch(**arguments: Any) -> None:
    from space.cli import launch

    raise typer.Exit(launch.launch(launch.Arguments(**arguments)))
