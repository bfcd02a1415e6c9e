import asyncio
import gc
import socket

from space.guest.agent import Agent
from space.guest.protocol import GUEST_ADDRESS, PORT


async def main() -> None:
    async with asyncio.TaskGroup() as tasks:
        agent = Agent(tasks)
        listener = socket.create_server((GUEST_ADDRESS, PORT))
        # Inherited by each connection: a short frame must not wait for the last one's acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = await asyncio.start_server(agent.serve, sock=listener, backlog=1024)
        # The collector would otherwise write to, and so unshare, every page of the base snapshot's heap.
        gc.freeze()
        await server.serve_forever()


asyncio.run(main())
