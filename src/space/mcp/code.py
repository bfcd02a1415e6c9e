"""The tool that runs code in the interpreter."""

import json
from typing import Any, Literal

from mcp import types
from pydantic import Field

from space.client import CodeResult
from space.client.files import AsyncFiles
from space.mcp.config import ServerConfig
from space.mcp.output import Capture, scratch_path
from space.mcp.tool import TimedArguments, Tool, image, reply
from space.mcp.workspace import Workspace
from space.model.errors import SpaceError
from space.model.template import DEFAULT_TEMPLATE, INTERPRETER_TEMPLATE, STOCK_NAMES

_MAX_IMAGES = 8
_WITHOUT_INTERPRETER = {DEFAULT_TEMPLATE, *STOCK_NAMES} - {INTERPRETER_TEMPLATE}


class RunCodeArguments(TimedArguments):
    code: str
    language: Literal["python", "javascript", "bash"] = Field("python", description="Each has its own state.")


def tools(config: ServerConfig) -> list[Tool[Any]]:
    """Offers `run_code` unless the template is known to lack the interpreter. A call then finds out."""
    if config.options.get("image"):
        return []
    if (
        not config.sandbox_id
        and not config.options.get("snapshot")
        and config.template in _WITHOUT_INTERPRETER
    ):
        return []
    run_code = Tool(
        "run_code",
        "Run code",
        "Runs code in the sandbox, as a cell of a notebook: variables and imports last between calls. "
        "Returns what it printed, the value of its last expression, and any plots as images. "
        "Python has numpy, pandas, scipy and matplotlib. It sees the same files as the other tools. "
        f"It is interrupted after {config.timeout_s:g} seconds unless you give timeout_seconds.",
        RunCodeArguments,
        _run,
        destructive=True,
        open_world=True,
    )
    return [run_code]


async def _run(workspace: Workspace, arguments: RunCodeArguments) -> types.CallToolResult:
    config, sandbox = workspace.config, await workspace.sandbox(arguments.sandbox)
    timeout_s = arguments.timeout_seconds or config.timeout_s
    execution = await sandbox.run_code(arguments.code, language=arguments.language, timeout=timeout_s)
    files, error = sandbox.files.as_user(config.user), execution.error
    images, notes = await _images(execution.results, files, config.max_image_bytes)
    texts = {
        "stdout": execution.stdout,
        "stderr": execution.stderr,
        "result": "\n".join([*filter(None, map(_text, execution.results)), *notes]),
        "error": f"{error.name}: {error.value}\n{error.traceback}" if error else "",
    }
    sections = []
    for name, text in texts.items():
        if text:
            shown = await Capture(config.max_output_bytes, text.encode(errors="backslashreplace")).shown(
                files
            )
            sections.append(f"{name}:\n" + shown.removesuffix("\n"))
    if execution.truncated:
        sections.append("[Some output was too large to keep. Write it to a file instead.]")
    timed_out = error is not None and error.name == "TimeoutError"
    return reply("\n".join(sections) or "It ran, and printed nothing.", *images, is_error=timed_out)


def _text(result: CodeResult) -> str | None:
    """Picks a result's best text. The plain text beside a richer form is often only the object's type."""
    if result.text and not result.text.startswith("<IPython.core.display."):
        return result.text
    as_json = None if result.json is None else json.dumps(result.json, ensure_ascii=False)
    return result.markdown or result.latex or result.html or result.svg or as_json or result.text


async def _images(
    results: list[CodeResult], files: AsyncFiles, room_bytes: int
) -> tuple[list[types.ImageContent], list[str]]:
    """Returns the images that fit in one result, and notes on the rest."""
    shown: list[types.ImageContent] = []
    notes: list[str] = []
    for result in results:
        if not (data := result.png or result.jpeg):
            continue
        kind = "png" if result.png else "jpeg"
        if len(data) <= room_bytes and len(shown) < _MAX_IMAGES:
            shown.append(image(data, f"image/{kind}"))
            room_bytes -= len(data)
            continue
        try:
            outcome = f"It is in {(await files.write(scratch_path(kind), data)).path}"
        except SpaceError as error:
            outcome = f"It could not be saved: {error.message}"
        notes.append(f"[An image of {len(data)} bytes did not fit in this result. {outcome}]")
    return shown, notes
