"""The interpreter's routes. The host has authorized whatever reaches them."""

import asyncio
import json
from typing import Any

from .contexts import Context, Contexts
from .languages import Cell, language_named
from .limits import Refusal
from .wire import Exchange

# It also finds the connections that a fork or a restore has left with no other end.
_KEEP_ALIVE_S = 5


class Routes:
    def __init__(self, contexts: Contexts) -> None:
        self._contexts = contexts

    async def answer(self, exchange: Exchange) -> None:
        contexts = self._contexts
        match exchange.method, exchange.path.strip("/").split("/"):
            case "POST", ["execute"]:
                asked = _object_in(exchange.body)
                cell = _cell_of(asked)
                await _execute(exchange, self._context_for(asked), cell)
            case "GET", ["contexts"]:
                exchange.reply([context.to_json() for context in contexts.all()])
            case "POST", ["contexts"]:
                asked = _object_in(exchange.body)
                if (cwd := _text(asked, "cwd")) and not _suits_the_system(cwd):
                    raise Refusal(400, "cwd must be valid Unicode, with no NUL")
                made = await contexts.create(language_named(_text(asked, "language")), cwd)
                exchange.reply(made.to_json())
            case "POST", ["contexts", context_id, "restart"]:
                await contexts.get(context_id).restart()
                exchange.reply({})
            case "DELETE", ["contexts", context_id]:
                contexts.remove(contexts.get(context_id))
                exchange.reply({})
            case "GET", ["health"]:
                exchange.reply({"ok": True})
            case _:
                raise Refusal(404, "the interpreter has no such route")

    def _context_for(self, asked: dict[str, Any]) -> Context:
        context_id, language = _text(asked, "context_id"), _text(asked, "language")
        if context_id is None:
            return self._contexts.default(language_named(language))
        if language:
            raise Refusal(400, "give a context or a language, not both")
        return self._contexts.get(context_id)


async def _execute(exchange: Exchange, context: Context, cell: Cell) -> None:
    async def keep_alive() -> None:
        while True:
            await asyncio.sleep(_KEEP_ALIVE_S)
            await exchange.send([{"type": "keep_alive"}])

    context.require_room()
    exchange.begin_events()
    async with asyncio.TaskGroup() as tasks:
        watchers = [tasks.create_task(exchange.wait_gone()), tasks.create_task(keep_alive())]
        await context.execute(cell, exchange.send)
        for watcher in watchers:
            watcher.cancel()
    await exchange.send([{"type": "end_of_execution"}])
    exchange.end()


def _object_in(body: bytearray) -> dict[str, Any]:
    try:
        asked = json.loads(body or b"{}")
    except (ValueError, RecursionError):
        asked = None
    if not isinstance(asked, dict):
        raise Refusal(400, "the body must be a JSON object")
    return asked


def _cell_of(asked: dict[str, Any]) -> Cell:
    code, env, timeout_s = _text(asked, "code"), asked.get("env_vars") or {}, asked.get("timeout_s")
    if code is None:
        raise Refusal(400, "code is required")
    if not isinstance(env, dict) or not all(
        name and "=" not in name and isinstance(value, str) and _suits_the_system(name + value)
        for name, value in env.items()
    ):
        raise Refusal(400, "env_vars must map names with no = to strings, all valid Unicode with no NUL")
    if timeout_s is not None and not (type(timeout_s) in (int, float) and 0 < timeout_s < 1e9):
        raise Refusal(400, "timeout_s must be a number above zero")
    return Cell(code, env, timeout_s)


def _text(asked: dict[str, Any], name: str) -> str | None:
    if not isinstance(text := asked.get(name), str | None):
        raise Refusal(400, f"{name} must be a string")
    return text


def _suits_the_system(text: str) -> bool:
    return "\0" not in text and text.encode(errors="replace").decode() == text
