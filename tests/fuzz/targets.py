"""Each parser that we wrote, as a function of bytes that raises only if the parser is at fault."""

import asyncio
import base64
import gzip
import io
import json
import os
import ssl
import tarfile
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from pydantic import ValidationError
from starlette.requests import Request

from space.api.e2b import connect
from space.api.e2b.processes import Start
from space.api.e2b.uploads import files_in
from space.client.sse import Events
from space.client.transport import Reply, finish
from space.client.unpacking import Unpacker
from space.dataplane import events, frames
from space.gateway import hello, masking
from space.guest.protocol import Kind, ProtocolError
from space.images.layers.tool.limits import Refusal
from space.images.layers.tool.reading import members
from space.images.layers.tool.spans import Scratch, Span
from space.images.layers.tool.stacking import Stack
from space.images.layers.tool.writing import write_root
from space.model.dockerfile.ignore import Ignore
from space.model.dockerfile.stages import parse
from space.model.dockerfile.steps import Config
from space.model.durations import parse_duration
from space.model.egress.names import normal_name, split_authority
from space.model.egress.policy import Policy
from space.model.env_files import parse_env_file
from space.model.errors import GuestError, InvalidRequest, SpaceError
from space.model.images import ImageName
from space.model.template import Reference
from space.rpc.replies import Output, parse_reply

TARGETS = {}
"""By name: the function, and inputs that it accepts."""

_MOST_BYTES = 2**22
_SECRET = b"s3cr3t-s3cr3t"


def target(*seeds):
    return lambda function: TARGETS.setdefault(function.__name__, (function, seeds))[0]


def _text(data):
    return data.decode(errors="replace")


def _tar(form):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=form) as tar:
        for name, kind, link in (
            ("d", tarfile.DIRTYPE, ""),
            ("d/" + "é" * 60, tarfile.REGTYPE, ""),
            ("d/s", tarfile.SYMTYPE, "../d"),
            ("d/s2/.wh.x", tarfile.REGTYPE, ""),
            ("h", tarfile.LNKTYPE, "d/" + "é" * 60),
        ):
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, link, 3 * (kind == tarfile.REGTYPE)
            tar.addfile(member, io.BytesIO(b"abc"))
    return packed.getvalue()[: tar.offset]


def _with_checksums(data):
    """Or the fuzzer would never get a changed header past its checksum."""
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in blocks:
        if len(block) == 512 and block[257:262] == b"ustar":
            block[148:156] = b" " * 8
            block[148:155] = b"%06o\0" % sum(block)
    return b"".join(blocks)


def _client_hello():
    context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
    context.set_alpn_protocols(["h2", "http/1.1"])
    with suppress(ssl.SSLWantReadError):
        context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="example.com").do_handshake()
    return sent.read()


@target(
    b"# escape=\\\nARG V=1\nFROM base:${V:-2} AS a\nARG V\nENV A=\"x ${V:?}\" B='y'\nWORKDIR /a/$B\n"
    b'USER 1:2\nRUN <<-EOF cat\n\tx\n\tEOF\nRUN ["a", "b"] \\\n c\n'
    b"FROM a\nCOPY --from=a --chown=1 --chmod=755 a* /b/\n"
    b'ADD ["a", "b"]\nSHELL ["sh"]\nLABEL a=b\nEXPOSE 1\nENTRYPOINT a\nCMD []\nARG C=${A-x}${V:+1}'
)
def dockerfile(data):
    with suppress(InvalidRequest):
        return [stage.plan(Config()) for stage in parse(_text(data), {"V": "1"}, "amd64").stages]


@target(b"# a\n**/*.py[co]\n!a/b?\n/c/**\n[^a-z]\\*")
def dockerignore(data):
    with suppress(InvalidRequest):
        ignore = Ignore(_text(data))
        return [(ignore.excludes(path), ignore.may_except_within(path)) for path in ("a/b.pyc", "a" * 200)]


@target(b"A=1\r\nexport B=\"x\\n y\" # c\nC='z'\nD\n")
def env_file(data):
    with suppress(InvalidRequest):
        return parse_env_file(_text(data), ".env")


@target(b"example.com:443", "Bücher.example.".encode(), b"1.5m", b"example.com/a/b:c@sha256:" + b"0" * 64)
def names(data):
    text, found = _text(data), []
    for parser, refusal in (
        *((each, ValueError) for each in (normal_name, split_authority, parse_duration)),
        (Reference.parse, InvalidRequest),
        (lambda text: ImageName.parse(text, "example.com"), InvalidRequest),
    ):
        with suppress(refusal):
            found.append(parser(text))
            assert parser is not normal_name or normal_name(found[-1]) == found[-1]
    return found


@target(b"*.example.com:443", b"10.0.0.0/8", b"Example.com.")
def policy(data):
    with suppress(ValidationError, InvalidRequest):
        parsed = Policy.model_validate({"egress": {"allow": [_text(data)]}})
        assert Policy.model_validate(json.loads(parsed.model_dump_json())) == parsed
        return parsed


@target(_client_hello())
def client_hello(data):
    with suppress(ValueError):
        found = hello.parse(data)
        assert isinstance(found, hello.Hello) or len(data) < found <= hello.MAX_BYTES
        return found


@target(b"\x03a " + _SECRET + b"\n" + _SECRET * 2)
def masks(data):
    """However a body is cut, no secret comes out of it, and its length stays."""
    stream, size = masking.Stream(masking.Mask([_SECRET])), int.from_bytes(data[:1]) + 1
    passed = b"".join(stream.feed(data[at : at + size]) for at in range(0, len(data), size)) + stream.finish()
    assert (_SECRET in passed, len(passed)) == (False, len(data))
    return passed


@target(b'\0{"type": "started", "pid": 7}', b"\1" + bytes(8) + b"output")
def agent_reply(data):
    with suppress(ProtocolError):
        return parse_reply(list(Kind)[int.from_bytes(data[:1]) % len(Kind)], data[1:])


@target(_tar(tarfile.PAX_FORMAT), _tar(tarfile.GNU_FORMAT), gzip.compress(_tar(tarfile.PAX_FORMAT), mtime=0))
def layer(data):
    """What we write, another reader must find to stay in its root."""
    with ExitStack() as stack, suppress(Refusal):
        source, spare = (stack.enter_context(tempfile.NamedTemporaryFile()) for _ in range(2))
        os.write(source.fileno(), _with_checksums(data))
        scratch, layers, output = Scratch(spare.name, _MOST_BYTES), Stack(), io.BytesIO()
        stack.callback(os.close, scratch._fd)
        for _ in range(2):
            layers.add(members(Span(source.fileno(), 0, len(data)), scratch), whiteouts=True)
        write_root(layers.finish(), output, _MOST_BYTES)
        with tarfile.open(fileobj=io.BytesIO(output.getvalue())) as tar:
            assert not [name for name in tar.getnames() if name.startswith("/") or ".." in name.split("/")]
            return tar.getnames()


@target(_tar(tarfile.PAX_FORMAT), _tar(tarfile.GNU_FORMAT))
def download(data):
    with tempfile.TemporaryDirectory() as scratch:
        (beside := Path(scratch, "beside")).mkdir()
        try:
            with suppress(GuestError), Unpacker(beside / "in", max_bytes=_MOST_BYTES) as unpacker:
                unpacker.feed(_with_checksums(data))
                unpacker.finish()
                return True
        finally:
            assert {each.name for top in (beside, beside.parent) for each in top.iterdir()} <= {
                "in",
                "beside",
            }


@target(b'--b\r\nContent-Disposition: form-data; name="file"; filename="a%22"\r\n\r\nx\r\n--b--\r\n')
def upload(data):
    async def receive():
        return {"type": "http.request", "body": data}

    async def read():
        scope = {"type": "http", "headers": [(b"content-type", b"multipart/form-data; boundary=b")]}
        return [
            (name, [part async for part in parts]) async for name, parts in files_in(Request(scope, receive))
        ]

    with suppress(InvalidRequest):
        return asyncio.run(read())


@target(b'\0\0\0\0\x28{"process": {"cmd": "a", "args": ["b"]}}' * 2)
def connect_messages(data):
    async def receive():
        return {"type": "http.request", "body": data}

    async def read():
        scope = {"type": "http", "headers": [(b"content-type", b"application/connect+json")]}
        return [message async for message in connect.messages(Request(scope, receive), Start)]

    with suppress(SpaceError):
        return finish(read())


@target(b'\x03out"\n\n\0put')
def event_stream(data):
    """However a stream is cut, and whatever a guest says in it, the SDK reads what was sent."""
    said, size = [each for each in data.split(b"\0") if each], int.from_bytes(data[:1]) + 1
    sent = b"".join(
        events._encode([frames._output(Output("stdout", number, each)), frames.closed(_text(each))])
        + events._encode([])
        for number, each in enumerate(said)
    )
    parts = (sent[at : at + size] for at in range(0, len(sent), size))

    async def read():
        return next(parts, b"")

    stream = Events(Reply(200, read, None, {}))
    for number, each in enumerate(said):
        output, closed = finish(stream.next()), finish(stream.next())
        assert (output["id"], base64.b64decode(output["data_base64"])) == (str(number), each)
        assert closed == {"type": "closed", "reason": _text(each)}
    assert finish(stream.next()) is None
    return said
