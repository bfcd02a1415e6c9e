import asyncio
import socket
import struct

import pytest

from space.guest import protocol, tunnels


def test_a_tunnel_outlasts_the_hosts_half_close_and_ends_once_the_host_has_gone(monkeypatch):
    monkeypatch.setattr(protocol, "HEARTBEAT_S", 1)

    async def check(port, agent):
        with socket.create_connection(agent.getsockname()) as host:
            reader, writer = await asyncio.open_connection(sock=agent.accept()[0])
            carrying = asyncio.ensure_future(tunnels.tunnel(reader, writer, port.getsockname()[1]))
            host.shutdown(socket.SHUT_WR)
            assert not (await asyncio.wait([carrying], timeout=1.2))[0]
            host.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        async with asyncio.timeout(60):
            await carrying
        writer.transport.abort()

    with socket.create_server(("127.0.0.1", 0)) as silent, socket.create_server(("127.0.0.1", 0)) as agent:
        asyncio.run(check(silent, agent))


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.1.1"])
def test_a_server_on_any_loopback_address_is_found_unless_loopback_is_spared(monkeypatch, address):
    monkeypatch.setattr(tunnels, "_ADDRESSES", ("127.0.0.1", "127.0.0.9"))

    async def peer(port, spares_loopback):
        _, writer = await tunnels._connect(port, spares_loopback)
        writer.transport.abort()
        return writer.get_extra_info("peername")

    with socket.create_server((address, 0)) as listener:
        port = listener.getsockname()[1]
        assert asyncio.run(peer(port, False)) == (address, port)
        with pytest.raises(protocol.CallError):
            asyncio.run(peer(port, True))
