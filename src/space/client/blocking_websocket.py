"""The library's blocking WebSocket, made safe to open over TLS 1.3."""

import threading
from typing import Any

from websockets.sync.client import ClientConnection


class Connection(ClientConnection):
    """Reads nothing until its request is sent.

    The library reads in a thread of its own. If that thread handles a server's session ticket while the
    request is being written, OpenSSL loses the request: https://github.com/openssl/openssl/issues/7967
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._may_read = threading.Event()
        super().__init__(*arguments, **options)

    def handshake(self, *arguments: Any, **options: Any) -> None:
        try:
            super().handshake(*arguments, **options)
        finally:
            self._may_read.set()

    def send_data(self) -> None:
        try:
            super().send_data()
        finally:
            self._may_read.set()

    def recv_events(self) -> None:
        self._may_read.wait()
        super().recv_events()
