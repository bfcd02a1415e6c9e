import asyncio
from unittest import mock

import pytest

from space.builds.stock.interpreter import contexts
from space.builds.stock.interpreter.limits import Refusal
from space.builds.stock.interpreter.routes import Routes


def test_cells_are_refused_until_one_leaves_the_line(tmp_path, monkeypatch):
    async def forever(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr(contexts, "MAX_CELLS_IN_LINE", 2)
    monkeypatch.setattr(contexts.Context, "_wait_kernel", forever)
    routes = Routes(contexts.Contexts(str(tmp_path)))

    async def send_cell():
        exchange = mock.Mock(method="POST", path="/execute", body=b'{"code": "1"}', wait_gone=forever)
        answering = asyncio.ensure_future(routes.answer(exchange))
        await asyncio.sleep(0)
        return answering

    async def check():
        first, second = await send_cell(), await send_cell()
        with pytest.raises(Refusal, match="already has 2 cells running or waiting") as refused:
            await (await send_cell())
        assert (refused.value.status, first.done(), second.done()) == (429, False, False)
        second.cancel()
        await asyncio.wait([second])
        assert not (await send_cell()).done()

    asyncio.run(check())
