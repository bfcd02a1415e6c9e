"""The tables of commands."""

from collections.abc import Iterator

from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption
from typer.main import get_group

from space.cli.main import build_app
from tools.manual.markdown import blocks, table

_HEAD = ("Command", "Options", "Description")


def render() -> str:
    """One table for the top-level commands, and one for each group of subcommands."""
    commands = get_group(build_app()).commands
    single = [
        _row(f"space {name}", each) for name, each in commands.items() if isinstance(each, TyperCommand)
    ]
    parts = [table(_HEAD, single)]
    for name, group in commands.items():
        if isinstance(group, TyperGroup):
            parts += [f"### space {name}", group.help or "", table(_HEAD, _rows(f"space {name}", group))]
    return blocks(*parts)


def _rows(prefix: str, group: TyperGroup) -> Iterator[tuple[str, str, str]]:
    for name, command in group.commands.items():
        if isinstance(command, TyperGroup):
            yield from _rows(f"{prefix} {name}", command)
        elif isinstance(command, TyperCommand):
            yield _row(f"{prefix} {name}", command)


def _row(name: str, command: TyperCommand) -> tuple[str, str, str]:
    arguments = [_argument(each) for each in command.params if isinstance(each, TyperArgument)]
    options = [
        f"`{'/'.join([*each.opts, *each.secondary_opts])}`"
        for each in command.params
        if isinstance(each, TyperOption)
    ]
    return f"`{' '.join([name, *arguments])}`", " ".join(options), command.help or ""


def _argument(argument: TyperArgument) -> str:
    name = argument.metavar or argument.opts[0].upper() + ("..." if argument.nargs == -1 else "")
    return name if argument.required else f"[{name}]"
