"""The tools that read, write and list a sandbox's files."""

import re
from base64 import b64decode, b64encode
from typing import Literal

from mcp import types
from pydantic import Field

from space.client import FileInfo
from space.client.files import AsyncFiles
from space.guest.file_limits import MAX_LINES, MAX_LINES_BYTES
from space.mcp.output import whole_characters
from space.mcp.tool import Arguments, Tool, image, reply
from space.mcp.workspace import Workspace
from space.model.errors import InvalidRequest
from space.model.limits import MAX_LIST_DEPTH, MAX_PATH_BYTES
from space.model.text import printable

# The four that models take. A name's ending proves nothing, and a false image fails the model's whole turn.
_IMAGES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a.{0,8}\0",
    "image/webp": rb"RIFF....WEBPVP8",
}
PATH_HELP = "In the sandbox. A relative path starts where commands do."


class ReadFileArguments(Arguments):
    path: str = Field(min_length=1, description=PATH_HELP)
    offset: int = Field(0, ge=0, lt=2**53, description="The byte to start at.")
    encoding: Literal["utf-8", "base64"] = Field("utf-8", description="base64 gives the exact bytes.")
    start_line: int | None = Field(None, ge=1, lt=2**53, description="Read text by lines, from this one.")
    limit: int | None = Field(None, ge=1, le=MAX_LINES, description="Read text by lines, this many.")


class WriteFileArguments(Arguments):
    path: str = Field(min_length=1, description=PATH_HELP)
    content: str
    encoding: Literal["utf-8", "base64"] = Field("utf-8", description="That of `content`.")
    append: bool = Field(False, description="Add to the file's end.")


class ListFilesArguments(Arguments):
    path: str = Field(".", min_length=1, description=PATH_HELP)
    depth: int = Field(1, ge=1, le=MAX_LIST_DEPTH, description="How many levels to list.")
    offset: int = Field(0, ge=0, description="How many entries to skip.")


async def files_of(workspace: Workspace, arguments: Arguments) -> AsyncFiles:
    return (await workspace.sandbox(arguments.sandbox)).files.as_user(workspace.config.user)


async def _read(workspace: Workspace, arguments: ReadFileArguments) -> types.CallToolResult:
    files, page_bytes = await files_of(workspace, arguments), workspace.config.max_output_bytes
    if arguments.start_line or arguments.limit:
        return await _read_lines(files, arguments, page_bytes)
    if arguments.encoding == "base64":
        page_bytes = page_bytes // 4 * 3
    data = await files.read(arguments.path, offset=arguments.offset, length=page_bytes + 1)
    page, has_more = data[:page_bytes], len(data) > page_bytes
    if not data:
        return reply(
            f"[The file ends before byte {arguments.offset}.]" if arguments.offset else "[The file is empty.]"
        )
    if arguments.encoding == "base64":
        parts = [b64encode(page).decode()]
    elif not arguments.offset and (media_type := _image_type(data)):
        return await _read_image(files, arguments.path, media_type, workspace.config.max_image_bytes)
    elif b"\0" in page:
        return reply(
            f"[This is binary data{await _size(files, arguments.path)}, which begins {page[:16].hex(' ')}. "
            'Inspect it with a command, or read it with encoding="base64".]'
        )
    else:
        page = whole_characters(page) if has_more else page
        parts = [page.decode(errors="replace")]
        if parts[0].encode() != page:
            parts.append(
                '[Bytes that are not UTF-8 are shown as \ufffd; encoding="base64" gives them exactly.]'
            )
    if has_more:
        size = await _size(files, arguments.path)
        parts.append(f"[The file{size} goes on: call read_file with offset={arguments.offset + len(page)}.]")
    return reply(*parts)


async def _read_lines(
    files: AsyncFiles, arguments: ReadFileArguments, max_bytes: int
) -> types.CallToolResult:
    if arguments.offset or arguments.encoding != "utf-8":
        raise InvalidRequest("start_line and limit count lines of text, so leave out offset and encoding")
    first, max_bytes = arguments.start_line or 1, min(max_bytes, MAX_LINES_BYTES)
    read = await files.read_lines(arguments.path, first, arguments.limit, max_bytes=max_bytes)
    if not read.lines:
        return reply(f"[The file has {read.total_lines} lines.]")
    total = "" if read.total_lines is None else f" of {read.total_lines}"
    note = f"Lines {first} to {first + len(read.lines) - 1}{total}."
    if read.is_cut:
        note += " The line is too long, and was cut."
    if read.next_line:
        note += f" For more, call read_file with start_line={read.next_line}."
    return reply(read.text + "\n", f"[{note}]")


def _image_type(data: bytes) -> str | None:
    return next((name for name, start in _IMAGES.items() if re.match(start, data, re.DOTALL)), None)


async def _read_image(files: AsyncFiles, path: str, media_type: str, max_bytes: int) -> types.CallToolResult:
    if len(data := await files.read(path, length=max_bytes + 1)) > max_bytes:
        raise InvalidRequest(f"the image is over the limit of {max_bytes} bytes; read a smaller copy of it")
    return reply(image(data, media_type))


async def _size(files: AsyncFiles, path: str) -> str:
    """Describes a file's size, except for a link or a kernel file, whose stated size is not its content's."""
    info = await files.stat(path)
    return f" of {info.size_bytes} bytes" if info.type == "file" and info.size_bytes else ""


async def _write(workspace: Workspace, arguments: WriteFileArguments) -> types.CallToolResult:
    try:
        is_text = arguments.encoding == "utf-8"
        data = (
            arguments.content.encode()
            if is_text
            else b64decode("".join(arguments.content.split()), validate=True)
        )
    except ValueError:
        raise InvalidRequest(f"content is not valid {arguments.encoding}") from None
    info = await (await files_of(workspace, arguments)).write(arguments.path, data, append=arguments.append)
    return reply(f"{'Appended' if arguments.append else 'Wrote'} {len(data)} bytes to {info.path}")


async def _list(workspace: Workspace, arguments: ListFilesArguments) -> types.CallToolResult:
    entries = await (await files_of(workspace, arguments)).list(arguments.path, depth=arguments.depth)
    lines: list[str] = []
    room = workspace.config.max_output_bytes
    for line in map(line_of, entries[arguments.offset :]):
        if (room := room - len(line.encode()) - 1) < 0 and lines:
            offset = arguments.offset + len(lines)
            lines.append(f"[There are {len(entries) - offset} more: call list_files with offset={offset}.]")
            break
        lines.append(line)
    return reply("\n".join(lines) or f"[The directory has {len(entries)} entries.]")


def line_of(entry: FileInfo) -> str:
    ending = {
        "directory": "/",
        "file": f"  {entry.size_bytes} bytes",
        "symlink": f" -> {entry.symlink_target}",
    }
    return printable(entry.path + ending.get(entry.type, ""), 2 * MAX_PATH_BYTES)


READ = Tool(
    "read_file",
    "Read a file",
    "Reads a file in the sandbox. A PNG, JPEG, GIF or WebP file is returned as an image that you can see. "
    "A long file comes in parts, each of which ends with the offset of the next. "
    "For some of its lines, pass start_line and limit.",
    ReadFileArguments,
    _read,
    read_only=True,
)
WRITE = Tool(
    "write_file",
    "Write a file",
    "Creates or replaces a file in the sandbox, and makes its missing parent directories.",
    WriteFileArguments,
    _write,
    destructive=True,
)
LIST = Tool(
    "list_files",
    "List files",
    "Lists a directory in the sandbox, hidden files included, with each file's size. Directories end in /.",
    ListFilesArguments,
    _list,
    read_only=True,
)
