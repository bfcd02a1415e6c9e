"""The lab's servers. Each records what it receives in the file `seen`."""

import asyncio
import gzip
import hashlib
import json
import os
import signal
import ssl
import sys
from pathlib import Path
from urllib.parse import parse_qsl

import dns.message
import dns.rcode
import dns.rrset
import grpc
import h2.config
import h2.connection
import h2.events
from hypercorn.asyncio import serve
from hypercorn.config import Config
from hyperframe.frame import GoAwayFrame

from tests.harness import lab


def record(kind, **fields):
    with Path("seen").open("a") as seen:
        seen.write(json.dumps({"kind": kind, **fields}) + "\n")


async def site(scope, receive, send):
    if scope["type"] == "lifespan":
        return
    headers = {}
    for name, value in scope["headers"]:
        headers[name.decode()] = ", ".join(filter(None, [headers.get(name.decode()), value.decode()]))
    request = {"method": scope.get("method"), "path": scope["raw_path"].decode(), "headers": headers}
    request |= {"query": scope["query_string"].decode()}
    request |= {"version": scope["http_version"], "address": scope["server"][0]}
    if scope["type"] == "websocket":
        record("http", **request)
        await receive()
        await send({"type": "websocket.accept"})
        while text := (await receive()).get("text"):
            await send({"type": "websocket.send", "text": f"{text} {headers.get('authorization')}"})
        return
    body = b""
    while True:
        message = await receive()
        body += message.get("body", b"")
        if not message.get("more_body"):
            break
    record("http", **request, sha256=hashlib.sha256(body).hexdigest())
    status, extra, pieces = await answer(request, scope["query_string"].decode(), body)
    await send(
        {
            "type": "http.response.start",
            "status": status,
            "headers": [(k.encode(), v.encode()) for k, v in extra.items()],
        }
    )
    if isinstance(pieces, bytes):
        await send({"type": "http.response.body", "body": pieces})
        return
    async for piece in pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})


async def answer(request, query, body):
    path, headers, options = request["path"], request["headers"], dict(parse_qsl(query))
    echo = json.dumps(request).encode()
    if path.startswith("/git/"):
        return await git(request, query, body)
    if (file := Path(f"files{path}", "index.html" if path.endswith("/") else "")).is_file():
        return (
            200,
            {"content-type": "text/html", "content-length": str(file.stat().st_size)},
            file.read_bytes(),
        )
    match path.rpartition("/")[2]:
        case "echo":
            return 200, {"x-echo": headers.get("authorization", ""), "content-length": str(len(echo))}, echo
        case "gzip" | "br":
            return 200, {"content-encoding": path[1:]}, gzip.compress(echo)
        case "pieces":
            return 200, {}, paced((echo[start : start + 7] for start in range(0, len(echo), 7)), 0)
        case "events":
            return 200, {"content-type": "text/event-stream"}, paced([b"data: tick\n\n"] * 3000, 0.1)
        case "pause":
            return 200, {}, paced([options["after"].encode(), b"never"], 3600)
        case "zeros":
            return 200, {}, paced([bytes(2**20)] * int(options["mib"]), 0)
        case "missing":
            return 404, {}, b"no such page\n"
        case "silent":
            await asyncio.sleep(3600)
        case "redirect":
            return 302, {"location": options["to"]}, b""
    return 200, {}, f"{headers['host'].partition(':')[0]}\n".encode()


async def paced(pieces, pause_s):
    for piece in pieces:
        yield piece
        await asyncio.sleep(pause_s)


async def git(request, query, body):
    env = {"GIT_PROJECT_ROOT": str(Path.cwd()), "GIT_HTTP_EXPORT_ALL": "1", "PATH_INFO": request["path"]}
    env |= {"REQUEST_METHOD": request["method"], "QUERY_STRING": query, "PATH": os.environ["PATH"]}
    for name, header in (("CONTENT_TYPE", "content-type"), ("HTTP_CONTENT_ENCODING", "content-encoding")):
        env[name] = request["headers"].get(header, "")
    backend = await asyncio.create_subprocess_exec("git", "http-backend", env=env, stdin=-1, stdout=-1)
    head, _, content = (await backend.communicate(body))[0].partition(b"\r\n\r\n")
    return 200, dict(line.lower().split(": ", 1) for line in head.decode().splitlines()), content


class Datagrams(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, sender):
        if self.transport.get_extra_info("sockname")[1] != 53:
            record("udp")
            return
        reply = dns.message.make_response(query := dns.message.from_wire(data))
        name = query.question[0].name
        record(
            "dns",
            name=(text := name.to_text(omit_final_dot=True)),
            address=self.transport.get_extra_info("sockname")[0],
        )
        if address := json.loads(Path("zone").read_text()).get(text):
            reply.answer.append(dns.rrset.from_text(name, 0, "IN", "A", address))
        else:
            reply.set_rcode(dns.rcode.NXDOMAIN)
        self.transport.sendto(reply.to_wire(), sender)


async def greet_and_echo(reader, writer):
    address = writer.get_extra_info("sockname")[0]
    record("tcp", address=address)
    writer.write(f"{address}\n".encode())
    while data := await reader.read(65_536):
        writer.write(data)
        await writer.drain()
    writer.close()


async def greet_as_ssh(reader, writer):
    """Goes as far as the key exchange, which shows that the client's bytes pass both ways."""
    writer.write(b"SSH-2.0-Lab\r\n")
    record("tcp", greeting=(await reader.readline()).decode())
    await reader.read(65_536)
    writer.close()


async def send_goaway(reader, writer):
    """Announces in mid-response that it is going, as a server does that is being replaced."""
    state = h2.connection.H2Connection(h2.config.H2Configuration(client_side=False))
    state.initiate_connection()
    while not any(
        isinstance(event, h2.events.RequestReceived)
        for event in state.receive_data(await reader.read(65_536))
    ):
        writer.write(state.data_to_send())
    state.send_headers(1, [(":status", "200")])
    writer.write(state.data_to_send() + GoAwayFrame(last_stream_id=1).serialize())
    await asyncio.sleep(0.5)
    state.send_data(1, b"whole", end_stream=True)
    writer.write(state.data_to_send())
    await reader.read()


async def chat(requests, context):
    async for request in requests:
        if request == b"fail":
            await context.abort(grpc.StatusCode.NOT_FOUND, "as asked")
        yield request + dict(context.invocation_metadata()).get("authorization", "").encode()


def config(addresses, protocols, port=443):
    made = Config()
    made.bind = [f"{address}:{port}" for address in addresses]
    made.insecure_bind = [f"{address}:80" for address in addresses if port == 443]
    made.certfile, made.keyfile, made.alpn_protocols, made.loglevel = (
        "origin.crt",
        "origin.key",
        protocols,
        "CRITICAL",
    )
    return made


async def main():
    loop = asyncio.get_running_loop()
    for address in ((lab.RESOLVER, 53), (lab.OTHER, 53), (lab.SHARED, 443)):
        await loop.create_datagram_endpoint(Datagrams, address)
    if "resolver" in sys.argv:
        await asyncio.Event().wait()
    await asyncio.start_server(greet_and_echo, "0.0.0.0", 5432)
    await asyncio.start_server(greet_as_ssh, lab.SSH, 443)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("origin.crt", "origin.key")
    tls.set_alpn_protocols(["h2"])
    await asyncio.start_server(send_goaway, lab.SHARED, 9443, ssl=tls)
    rpc = grpc.aio.server(
        handlers=[
            grpc.method_handlers_generic_handler("lab", {"Chat": grpc.stream_stream_rpc_method_handler(chat)})
        ]
    )
    pair = (Path("origin.key").read_bytes(), Path("origin.crt").read_bytes())
    rpc.add_secure_port(f"{lab.GRPC}:443", grpc.ssl_server_credentials([pair]))
    await rpc.start()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    sites = (
        config([lab.SHARED, lab.OPENED, lab.PRIVATE], ["h2", "http/1.1"]),
        config([lab.SHARED], ["h2", "http/1.1"], 8443),
        config([lab.OTHER], ["http/1.1"]),
    )
    await asyncio.gather(*(serve(site, each, shutdown_trigger=asyncio.Event().wait) for each in sites))


if __name__ == "__main__":
    asyncio.run(main())
