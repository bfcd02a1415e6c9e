"""A registry on loopback whose answers a test chooses, for the faults that a real one will not show."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

from tests.harness.oci import digest


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers))
        answer = self.server.guard(self) or self.server.routes.get(
            self.path.partition("?")[0], (404, {}, b"")
        )
        status, headers, body = (200, {}, answer) if isinstance(answer, bytes) else answer
        with suppress(OSError):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.writelines([body] if isinstance(body, bytes) else body)

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.forms.append(dict(parse_qsl(form.decode())))
        self.do_GET()

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    """Answers from `routes`, unless `guard` answers first."""

    def __init__(self, tls, port):
        super().__init__(("127.0.0.1", port), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.reset()

    def reset(self):
        self.routes, self.seen, self.forms = {}, [], []
        self.guard = lambda request: None

    def serve(self, repository, manifest, blobs):
        self.routes[f"/v2/{repository}/manifests/latest"] = manifest
        self.routes |= {f"/v2/{repository}/blobs/{digest(blob)}": blob for blob in blobs}

    def authorizations(self):
        return {headers["Authorization"] for _, headers in self.seen}


@contextmanager
def mock_registry(tls=None, port=0):
    with Mock(tls, port) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        try:
            yield server
        finally:
            server.shutdown()
