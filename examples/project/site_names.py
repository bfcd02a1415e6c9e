"""Shows a domain name as DNS spells it. It has a bug, for `examples/workspace.py` to fix."""

import http.server

import idna


def spelt(name):
    return idna.encode(name).decode()


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(spelt("Bücher.example").encode())


if __name__ == "__main__":
    server = http.server.HTTPServer(("127.0.0.1", 8000), Page)
    print("listening", flush=True)
    server.serve_forever()
