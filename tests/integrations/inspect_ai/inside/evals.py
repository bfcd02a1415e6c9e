"""Runs evals and samples with the sandbox `space`, which Inspect must find by its entry point."""

from contextlib import asynccontextmanager
from contextvars import Context

import anyio
import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

from space import Client


@tool
def shell():
    async def execute(script: str, service: str) -> str:
        """Runs a script.

        Args:
            script: What to run.
            service: Where to run it.
        """
        result = await sandbox(service or None).exec(["sh", "-c", script], timeout=120)
        return result.stdout + result.stderr

    return execute


def scripted(*calls):
    """A model that makes each call, `SCRIPT` or `(SERVICE, SCRIPT)`, and then answers with their output."""

    def reply(messages, *_):
        said = [each.text for each in messages if each.role == "tool"]
        if len(said) == len(calls):
            output = ModelOutput.from_content("mockllm", "".join(said))
        else:
            call = calls[len(said)]
            service, script = ("", call) if isinstance(call, str) else call
            output = ModelOutput.for_tool_call("mockllm", "shell", {"script": script, "service": service})
        output.usage = ModelUsage()  # Or Inspect would download a tokenizer.
        return output

    return get_model("mockllm/model", custom_outputs=reply, memoize=False)


def evaluate(log_dir, config, *calls, samples=None, solver=None, **options):
    task = inspect_ai.Task(
        samples or [Sample("Go.")],
        solver=solver or [use_tools(shell()), generate()],
        sandbox=inspect_ai.util.SandboxEnvironmentSpec("space", config),
    )
    options |= {"model": scripted(*calls), "log_dir": str(log_dir), "display": "none"}
    [log] = Context().run(inspect_ai.eval, task, **options)  # Apart from the event loop of async fixtures.
    return log


def answers(log):
    assert log.status == "success", log.error.message
    return [sample.output.completion for sample in log.samples]


def write(directory, **files):
    """Returns the path of the first file. `compose` is compose.yaml."""
    paths = [directory / ("compose.yaml" if name == "compose" else name) for name in files]
    for path, text in zip(paths, files.values(), strict=True):
        path.write_text(text)
    return str(paths[0])


def live_sandboxes():
    with Client() as client:
        return [each for each in client.list(metadata={"framework": "inspect"}) if each.state != "deleted"]


@asynccontextmanager
async def started(config):
    """Yields one sample's environments, by the calls that Inspect makes."""
    provider = registry_find_sandboxenv("space")
    await provider.task_init("test", config)
    try:
        environments = await provider.sample_init("test", config, {})
        yield environments
        await provider.sample_cleanup("test", config, environments, False)
    finally:
        await provider.task_cleanup("test", config, True)


async def eventually(environment, script):
    with anyio.fail_after(120):
        while not (await environment.exec(["sh", "-c", script])).success:  # noqa: ASYNC110
            await anyio.sleep(0.2)
