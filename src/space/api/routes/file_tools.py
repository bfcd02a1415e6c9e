"""Routes that edit and search a sandbox's files, and read them by line."""

from fastapi import Response

from space.api.dependencies import Idempotency
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.routes.files import Files, json_response
from space.api.schemas import file_tools as bodies
from space.api.schemas.files import Entry
from space.guest.protocol import FileOp
from space.model.digests import digest_of, hex_of
from space.model.tenancy import Role
from space.rpc.agent import file_tools
from space.rpc.agent.replies import FileEntry, FoundLine

router = management_router("files", reads=Role.MEMBER, is_audited=False, reads_sandbox=True)

_FILES = "/sandboxes/{sandbox_id}/files"


@router.post(f"{_FILES}:edit", response_model=bodies.Edited, openapi_extra=INCUBATING)
async def edit_file(sandbox: Files, body: bodies.Edit, idempotency: Idempotency) -> Response:
    """Replace exact text in a file, atomically. A repeat with the same key gets the first one's result."""
    # The guest remembers it. It leaves out the sandbox's id, since a fork has its parent's edits.
    key = idempotency.key()
    once = hex_of(digest_of([key.text, body.model_dump(exclude_defaults=True)])) if key else ""
    files = await sandbox.open(body.user)
    with sandbox.streaming():
        edited = await file_tools.edit(
            files,
            body.path,
            body.old_text,
            body.new_text,
            replace_all=body.replace_all,
            encoding=body.encoding,
            once=once,
        )
    return json_response(path=edited.path, replacements=edited.replacements)


@router.post(f"{_FILES}:read_lines", openapi_extra=INCUBATING)
async def read_file_lines(sandbox: Files, body: bodies.ReadLines) -> bodies.Lines:
    """Read a range of a text file's lines."""
    files = await sandbox.open(body.user)
    with sandbox.streaming():
        header, lines = await file_tools.read_lines(
            files, body.path, body.start_line, body.limit, body.max_bytes, body.encoding
        )
    return bodies.Lines(
        lines=lines,
        start_line=body.start_line,
        next_line=body.start_line + len(lines) if header.has_more else None,
        total_lines=header.total_lines,
        truncated=header.is_truncated,
        is_cut=header.is_cut,
    )


@router.post(f"{_FILES}:glob", response_model=bodies.Globbed, openapi_extra=INCUBATING)
async def glob_files(sandbox: Files, body: bodies.Glob) -> Response:
    """Find the paths that match a glob, in order of name."""
    files, options = await sandbox.open(body.user), body.model_dump(exclude={"user"})
    with sandbox.streaming():
        found = await file_tools.search(files, FileOp.GLOB, FileEntry, body.limit, options)
    return json_response(entries=list(map(Entry.of, found.results)), **found.summary())


@router.post(f"{_FILES}:grep", response_model=bodies.Grepped, openapi_extra=INCUBATING)
async def grep_files(sandbox: Files, body: bodies.Grep) -> Response:
    """Find the lines that match a pattern, in a file or in every text file below a directory."""
    files, options = await sandbox.open(body.user), body.model_dump(exclude={"user"})
    max_lines = body.limit * (1 + 2 * body.context)
    with sandbox.streaming():
        found = await file_tools.search(files, FileOp.GREP, FoundLine, max_lines, options)
    lines = [{name: getattr(line, name) for name in bodies.FoundLine.model_fields} for line in found.results]
    return json_response(lines=lines, binary_files=found.binary_files, **found.summary())
