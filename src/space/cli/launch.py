"""What `run`, `exec` and `shell` do once their arguments have been read."""

import os
from pathlib import Path
from typing import NamedTuple

from space.cli import foreground, keyboard, mounts, policies, values
from space.cli.local_server import ensure_server
from space.cli.lookup import id_of, open_http
from space.cli.values import PullPolicy
from space.client import commands
from space.client.options import Argv, CommandOptions
from space.client.transport import finish


class Arguments(NamedTuple):
    """The parameters of the commands in `commands.py`. Each command has only some of them."""

    command: list[str]
    shell: bool = False
    sandbox: str | None = None
    template: str | None = None
    image: str | None = None
    pull: PullPolicy | None = None
    runtime: str | None = None
    vcpu: int | None = None
    memory: str | None = None
    disk: str | None = None
    volume: list[str] | None = None
    allow: list[str] | None = None
    deny: list[str] | None = None
    profile: list[str] | None = None
    secret: list[str] | None = None
    policy_file: Path | None = None
    env: list[str] | None = None
    env_file: list[Path] | None = None
    cwd: str | None = None
    user: str | None = None
    timeout: str | None = None
    tty: bool = False
    interactive: bool = False
    no_stdin: bool = False
    detach: bool = False
    yes: bool = False


def launch(given: Arguments) -> int:
    """Runs the command in the given sandbox, or else in a fresh one. Returns the exit code."""
    options = values.sandbox_options(given.runtime, given.vcpu, given.memory, given.disk)
    options.update(values.image_options(given.image, given.pull, given.template))
    options["network_policy"] = policies.policy_from(
        given.allow, given.deny, given.profile, given.secret, given.policy_file
    )
    options.update(mounts.mount_options(given.volume, given.user))
    given = given._replace(cwd=given.cwd or mounts.working_directory(options))
    command, command_options = _command(given), _command_options(given)
    if given.sandbox is not None and given.detach:
        print(_spawn(id_of(given.sandbox), command, command_options))
        return 0
    if given.sandbox is not None:
        return foreground.in_sandbox(id_of(given.sandbox), command, command_options)
    ensure_server(given.yes)
    return foreground.in_fresh_sandbox(given.template, options, command, command_options)


def _spawn(sandbox_id: str, argv: Argv, options: CommandOptions) -> str:
    from space.client.sync.sandbox import sync_and_warn

    with open_http() as http:
        finish(sync_and_warn(http, sandbox_id))
        process = finish(commands.start(http, sandbox_id, argv, options, attached=False, expects_input=False))
        finish(process.detach())
    return process.id


def _command(given: Arguments) -> Argv:
    if given.shell and len(given.command) > 1:
        raise values.bad_value(
            "it takes the whole command as one argument, so put quotes around it", "--shell"
        )
    return given.command[0] if given.shell else given.command


def _command_options(given: Arguments) -> CommandOptions:
    if given.interactive and given.no_stdin:
        raise values.bad_value("it cannot go with --no-stdin", "--interactive")
    if given.tty and not (given.no_stdin or given.detach) and os.isatty(0):
        keyboard.require_raw_mode()
    env = values.variables(given.env, given.env_file)
    if given.tty and "TERM" in os.environ:
        env = {"TERM": os.environ["TERM"]} | env
    return {
        "env": env,
        "cwd": given.cwd,
        "user": given.user,
        "timeout": values.seconds(given.timeout),
        "stdin": given.interactive if given.detach else not given.no_stdin and keyboard.has_input(),
        "pty": keyboard.size() if given.tty else None,
    }
