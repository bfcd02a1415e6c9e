"""Servers that run in a guest, on its localhost alone, and a client for a port's own origin."""

import httpx

from tests.harness.server import tls_context
from tests.harness.terminal import until
from tests.harness.waiting import WAIT_TIMEOUT_S

HTTP_PORT, ECHO_PORT = 8000, 7000

_SCRIPT = f"""
import base64, hashlib, http.server, json, socketserver, threading

class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)
        self.request.sendall(b"bye")

class Site(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.headers["upgrade"] and self.path == "/socket":
            return self.chat()
        if self.path.startswith("/raw/"):
            self.close_connection = True
            return self.wfile.write(bytes.fromhex(self.path[5:]))
        body = self.rfile.read(int(self.headers["content-length"] or 0))
        while self.headers["transfer-encoding"] and (size := int(self.rfile.readline(), 16)):
            body += self.rfile.read(size + 2)[:-2]
        seen = dict(path=self.path, sha256=hashlib.sha256(body).hexdigest())
        seen["headers"] = dict((name.lower(), value) for name, value in self.headers.items())
        reply = json.dumps(seen).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\\r\\nContent-Length: %d\\r\\n\\r\\n%b" % (len(reply), reply))

    do_POST = do_GET

    def chat(self):
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest())
        head = b"HTTP/1.1 101 \\r\\nUpgrade: websocket\\r\\nConnection: Upgrade\\r\\nSec-WebSocket-Accept: "
        self.wfile.write(head + accept + b"\\r\\n\\r\\n\\x81\\x02hi")
        while (start := self.rfile.read(6))[:1] == b"\\x81":
            text = bytes(b ^ start[2 + i % 4] for i, b in enumerate(self.rfile.read(start[1] & 127)))
            self.wfile.write(bytes([0x81, len(text)]) + text.upper())
        self.close_connection = True

echo = socketserver.ThreadingTCPServer(("127.0.0.1", {ECHO_PORT}), Echo)
threading.Thread(target=echo.serve_forever).start()
site = http.server.ThreadingHTTPServer(("127.0.0.1", {HTTP_PORT}), Site)
print("listening", flush=True)
site.serve_forever()
"""


def serve(sandbox):
    process = sandbox.stream(["python3", "-c", _SCRIPT])
    until(process, b"listening")
    process.detach()


def visit(server, port, path="/", method="GET", headers=None, **options):
    """As a browser would, which takes any name under localhost for this machine."""
    headers = {"Host": httpx.URL(port.url).netloc.decode(), **(headers or {})}
    return httpx.request(
        method,
        server.url + path,
        headers=headers,
        timeout=WAIT_TIMEOUT_S,
        trust_env=False,
        verify=tls_context(),
        **options,
    )
