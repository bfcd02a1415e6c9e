"""Typed calls between services. A call is a dataclass of its arguments, generic in the type of its reply."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, ClassVar, Generic, Self, TypeVar, dataclass_transform, get_args

from pydantic import TypeAdapter, ValidationError

from space.model.errors import Forbidden, InvalidRequest
from space.model.nodes import PeerRole
from space.rpc.channel import Frames

Reply = TypeVar("Reply")
Handler = Callable[[Any], Awaitable[object]]


@dataclass(frozen=True)
class Request:
    """A call as it arrives, before its arguments are validated."""

    method: str
    arguments: dict[str, object] = field(repr=False)
    trace: object = None

    @classmethod
    async def receive(cls, connection: Frames) -> Self:
        try:
            request: Self = _adapter(cls).validate_json(await connection.receive_frame())
        except ValidationError:
            raise InvalidRequest("the call is malformed") from None
        return request


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class Call(Generic[Reply]):
    """Each service has one subclass of this, and its calls are the direct subclasses of that.

    Every subclass is made a frozen dataclass.
    """

    method: ClassVar[str]
    """The name on the wire and in spans."""
    timeout_s: ClassVar[float | None]
    callers: ClassVar[tuple[PeerRole, ...]]
    """The roles that may make the call from another host."""
    _reply_type: ClassVar[object]

    def __init_subclass__(
        cls,
        method: str = "",
        timeout_s: float | None = 60,
        callers: tuple[PeerRole, ...] = (PeerRole.CONTROLLER,),
    ) -> None:
        super().__init_subclass__()
        dataclass(frozen=True)(cls)
        cls.method, cls.timeout_s, cls.callers = method, timeout_s, callers
        [cls._reply_type] = get_args(vars(cls)["__orig_bases__"][0])

    @classmethod
    def handled_by(cls, handler: Callable[[Self], Awaitable[Reply]]) -> tuple[type[Self], Handler]:
        """An entry for a server's dispatch table. mypy checks the handler's argument and its result."""
        return cls, handler

    @classmethod
    def decode(cls, request: Request) -> Self:
        """Validates a request that came over a local socket."""
        try:
            call: Self = _load(cls._find(request.method), request.arguments)
            # An unknown argument may ask for something, such as encryption, that must not be skipped.
            if request.arguments.keys() <= _dump(type(call), call).keys():
                return call
        except ValidationError:  # Not chained, since it quotes the arguments, which may hold secrets.
            pass
        raise InvalidRequest(f"the arguments of {request.method} are not valid")

    @classmethod
    def decode_from(cls, role: PeerRole, request: Request) -> Self:
        """Authorizes and validates a request that came from another host."""
        if role not in cls._find(request.method).callers:
            raise Forbidden(f"the role {role} may not make that call")
        return cls.decode(request)

    def encode(self) -> dict[str, object]:
        return {"method": self.method, "arguments": _dump(type(self), self)}

    def encode_reply(self, reply: Reply) -> object:
        return _dump(self._reply_type, reply)

    def decode_reply(self, encoded: object) -> Reply:
        reply: Reply = _load(self._reply_type, encoded)
        return reply

    @classmethod
    def _find(cls, method: str) -> type[Self]:
        for kind in cls.__subclasses__():
            if kind.method == method:
                return kind
        raise InvalidRequest("there is no such call")


_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _dump(kind: object, value: object) -> Any:
    # A warning would quote the value in the log, and the receiver validates it anyway.
    return _adapter(kind).dump_python(value, mode="json", by_alias=True, warnings=False)


def _load(kind: object, encoded: object) -> Any:
    # As JSON, since strict models such as Environment take a list for a tuple only there.
    return _adapter(kind).validate_json(json.dumps(encoded))
