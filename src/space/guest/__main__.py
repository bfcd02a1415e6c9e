import asyncio
import gc
import os
import socket
import traceback

from space.guest.agent import Agent
from space.guest.protocol import GUEST_ADDRESS, PORT
from space.guest.waiting import ThrottledSelector


async def main() -> None:
    async with asyncio.TaskGroup() as tasks:
        agent = Agent(tasks)
        await agent.kill_orphans()
        listener = socket.create_server((GUEST_ADDRESS, PORT))
        await asyncio.start_server(agent.serve, sock=listener, backlog=1024)
        # Garbage collection would write to, and so unshare, every page of the base snapshot's heap.
        gc.freeze()
        await asyncio.Event().wait()


try:
    asyncio.SelectorEventLoop(ThrottledSelector()).run_until_complete(main())
except BaseException:  # noqa: BLE001
    traceback.print_exc()
    os._exit(1)  # A tidy exit would wait for the host to hang up, and init would never restart us.
