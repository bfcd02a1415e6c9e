"""`space mcp` with its default template."""

import asyncio
import base64
import re

import pytest

from tests.harness.mcp import listening, over_http, text_of

NOISE = """
import numpy, PIL.Image
PIL.Image.fromarray(numpy.random.randint(256, size=(500, 500, 3), dtype="uint8"))
"""


@pytest.mark.exhaustive
def test_a_model_runs_code_and_sees_its_plots(builder):
    with listening(builder) as (_, url):
        asyncio.run(converse(url))


async def converse(url):
    async with over_http(url) as agent:
        assert await agent.call("run_code", code="x = 6; print('set')") == "stdout:\nset"
        await agent.call("checkpoint", name="six")
        assert await agent.call("run_code", code="x *= 7; x") == "result:\n42"
        await agent.call("rollback", checkpoint="six")
        assert await agent.call("run_code", code="x") == "result:\n6"
        assert "42" in await agent.call("run_code", code="console.log(6 * 7)", language="javascript")

        assert "ZeroDivisionError" in await agent.call("run_code", code="1 / 0")
        assert "within 1 s" in await agent.refused("run_code", code="while True: pass", timeout_seconds=1)
        path = re.search(r"is in (\S+)", await agent.call("run_code", code="print('x' * 20_000)"))[1]
        assert await agent.output(f"wc -c <{path}") == "20001"

        plot = await agent.result("run_code", code="import matplotlib.pyplot as plt; plt.plot([1, 2]);")
        assert base64.b64decode(plot.content[-1].data).startswith(b"\x89PNG")
        large = await agent.result("run_code", code=NOISE)
        assert [part.type for part in large.content] == ["text"]
        path = re.search(r"did not fit in this result. It is in (\S+)\]", text_of(large))[1]
        assert await agent.output(f"head -c 4 {path} | tail -c 3") == "PNG"
