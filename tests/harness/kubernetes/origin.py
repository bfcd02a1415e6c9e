"""`origin.py ADDRESS RESOLVER`: a site that tells who asked, and a resolver that leads *.test to it."""

import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset


class Site(BaseHTTPRequestHandler):
    timeout = 10

    def do_GET(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        line = json.dumps({"source": self.client_address[0], "path": self.path, "headers": headers}) + "\n"
        with Path("seen").open("a") as seen:
            seen.write(line)
        self.send_response(200)
        self.send_header("Content-Length", str(len(line)))
        self.end_headers()
        self.wfile.write(line.encode())


def resolve(address, resolver):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind((resolver, 53))
        while True:
            data, sender = server.recvfrom(4096)
            reply = dns.message.make_response(dns.message.from_wire(data))
            question = reply.question[0]
            if not question.name.to_text().lower().endswith(".test."):
                reply.set_rcode(dns.rcode.NXDOMAIN)
            elif question.rdtype == dns.rdatatype.A:
                reply.answer.append(dns.rrset.from_text(question.name, 0, "IN", "A", address))
            server.sendto(reply.to_wire(), sender)


if __name__ == "__main__":
    threading.Thread(target=resolve, args=sys.argv[1:], daemon=True).start()
    with ThreadingTCPServer((sys.argv[1], 80), Site) as site:
        site.serve_forever()
