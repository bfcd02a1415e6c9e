"""Clients that run in a guest."""

import json

AGENT_PID = "$(pgrep --oldest --parent 1 --full space.guest)"
"""Shell text. A command's own parent may be a launcher."""

_TALK = """
import json, socket, ssl, sys
address, port, name, requests = json.loads(sys.argv[1])
try:
    connection = socket.create_connection((address, port), 60)
    if name is not None:
        context = ssl.create_default_context()
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = context.wrap_socket(connection, server_hostname=name or None)
    for request in requests:
        connection.sendall(request.encode())
        reply = connection.recv(65536)
        while reply.startswith(b"HTTP") and not reply.endswith((b"0\\r\\n\\r\\n", b".\\n", b"}")):
            if not (more := connection.recv(65536)):
                break
            reply += more
        print(json.dumps(reply.decode(errors="replace")), flush=True)
except OSError as error:
    print(json.dumps(type(error).__name__))
"""


def curl(sandbox, *arguments):
    """The body, or curl's complaint."""
    result = sandbox.run(["curl", "-sS", "--max-time", "120", *arguments])
    return result.stdout + result.stderr


def talk(sandbox, address, port, *requests, sni=None):
    """The reply to each request, on one connection. `sni` turns TLS on; an empty one sends no name."""
    said = sandbox.run(["python3", "-c", _TALK, json.dumps([address, port, sni, requests])]).check().stdout
    return [json.loads(line) for line in said.splitlines()]


def get(host, path="/", more=""):
    return f"GET {path} HTTP/1.1\r\nHost: {host}\r\n{more}\r\n"


def status_of(reply):
    return int(reply.split()[1])
