"""Sends a command's whole result in one reply, within a memory budget."""

import codecs
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import aclosing, suppress
from uuid import UUID

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from space.dataplane.attachment import AttachTarget
from space.dataplane.disconnect import while_connected
from space.model import limits
from space.model.errors import RateLimited
from space.rpc.agent.replies import Gap, OutputEvent, ProcessExit

_SLICE_BYTES = 64 * 1024


class ResultResponse(Response):
    """Runs the command to its end, and sends the start of each stream as a `responses.CommandResult`."""

    def __init__(self, target: AttachTarget, held_bytes: Counter[UUID]) -> None:
        """`held_bytes` is shared: it counts what each organization's unfinished results hold."""
        super().__init__()
        self._target = target
        self._held_bytes = held_bytes
        self._output = {"stdout": bytearray(), "stderr": bytearray()}
        self._truncated = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with suppress(ClientDisconnect):
                await while_connected(receive, self._respond(send))
                await send({"type": "http.response.body"})
        finally:
            self._held_bytes -= {self._target.sandbox.organization_id: sum(map(len, self._output.values()))}

    async def _respond(self, send: Send) -> None:
        async with aclosing(self._target.follow()) as followed:
            while not isinstance(event := await anext(followed), ProcessExit):
                if isinstance(event, OutputEvent):
                    self._collect(event)
                self._truncated |= isinstance(event, Gap)
        await self._target.close()
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"application/json")],
            }
        )
        for part in self._encode(event):
            await send({"type": "http.response.body", "body": part.encode(), "more_body": True})

    def _collect(self, output: OutputEvent) -> None:
        organization_id = self._target.sandbox.organization_id
        data = output.data[: limits.MAX_COLLECTED_BYTES - len(self._output[output.stream])]
        if self._held_bytes[organization_id] + len(data) > limits.MAX_HELD_BYTES:
            raise RateLimited(
                f"this organization's unfinished results hold {limits.MAX_HELD_BYTES // limits.MIB} MiB; "
                "the command was started, and can be read as a stream",
                process_id=self._target.session.id,
            )
        self._held_bytes[organization_id] += len(data)
        self._output[output.stream] += data
        self._truncated |= len(data) < len(output.data)

    def _encode(self, ended: ProcessExit) -> Iterator[str]:
        """Encodes the result in slices, since JSON makes a control character six times its size."""
        fields = {"exit_code": ended.exit_code, "status": ended.status, "reason": ended.reason}
        yield json.dumps({"process_id": self._target.session.id, **fields, "truncated": self._truncated})[:-1]
        for stream, data in self._output.items():
            yield f', "{stream}": "'
            slices = (
                bytes(data[start : start + _SLICE_BYTES]) for start in range(0, len(data), _SLICE_BYTES)
            )
            for text in codecs.iterdecode(slices, "utf-8", "replace"):
                yield json.dumps(text, ensure_ascii=False)[1:-1]
            yield '"'
        yield "}"
