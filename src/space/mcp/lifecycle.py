"""The tools that save, restore and copy a sandbox."""

from typing import Annotated, Any

from mcp import types
from pydantic import Field

from space.mcp.config import ServerConfig
from space.mcp.tool import Arguments, Tool, reply
from space.mcp.workspace import Workspace

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,64}$")]


class CheckpointArguments(Arguments):
    name: Name = Field(description="A name for it, such as before-upgrade.")


class RollbackArguments(Arguments):
    checkpoint: Name = Field(description="The name of a checkpoint of this same sandbox.")


class ForkArguments(Arguments):
    count: int = Field(1, ge=1, description="How many copies to make.")


class DiscardArguments(Arguments):
    checkpoint: Name | None = Field(None, description="Delete only this checkpoint of the sandbox.")


async def _checkpoint(workspace: Workspace, arguments: CheckpointArguments) -> types.CallToolResult:
    await workspace.checkpoint(arguments.sandbox, arguments.name)
    return reply(f"Saved {arguments.sandbox} as the checkpoint {arguments.name}.")


async def _rollback(workspace: Workspace, arguments: RollbackArguments) -> types.CallToolResult:
    await workspace.rollback(arguments.sandbox, arguments.checkpoint)
    return reply(f"{arguments.sandbox} is as it was at the checkpoint {arguments.checkpoint}.")


async def _fork(workspace: Workspace, arguments: ForkArguments) -> types.CallToolResult:
    names = await workspace.fork(arguments.sandbox, arguments.count)
    return reply(f"Made {', '.join(names)}. To work in a fork, give its name to any tool as `sandbox`.")


async def _discard(workspace: Workspace, arguments: DiscardArguments) -> types.CallToolResult:
    if arguments.checkpoint:
        await workspace.discard_checkpoint(arguments.sandbox, arguments.checkpoint)
        return reply(f"Deleted the checkpoint {arguments.checkpoint} of {arguments.sandbox}.")
    await workspace.discard_fork(arguments.sandbox)
    return reply(f"Deleted {arguments.sandbox}, and its checkpoints.")


def tools(config: ServerConfig) -> list[Tool[Any]]:
    checkpoint = Tool(
        "checkpoint",
        "Save a checkpoint",
        "Saves the sandbox's files, memory and running processes under a name, so that `rollback` can "
        f"return to them. Use it before a risky step. There can be {config.max_checkpoints} at once.",
        CheckpointArguments,
        _checkpoint,
        interruptible=False,
    )
    rollback = Tool(
        "rollback",
        "Roll back to a checkpoint",
        "Returns the sandbox's files, memory and processes to one of its checkpoints. All that changed in it "
        "since is lost. Every checkpoint stays, and can be used again.",
        RollbackArguments,
        _rollback,
        destructive=True,
    )
    fork = Tool(
        "fork",
        "Fork the sandbox",
        "Makes independent copies of the sandbox, with its files, memory and running processes, to try "
        "several approaches side by side. Returns their names, which every tool takes as `sandbox`. "
        f"There can be {config.max_forks} at once.",
        ForkArguments,
        _fork,
        interruptible=False,
    )
    discard = Tool(
        "discard",
        "Delete a fork or a checkpoint",
        "Deletes a fork (give `sandbox`) or a checkpoint (give `checkpoint`), to make room for another.",
        DiscardArguments,
        _discard,
        destructive=True,
        interruptible=False,
    )
    offered: list[Tool[Any]] = [checkpoint, rollback] if config.max_checkpoints else []
    if config.max_forks:
        offered.append(fork)
    return [*offered, discard] if offered else []
