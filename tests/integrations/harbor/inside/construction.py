"""Environments as a trial would construct them."""

from contextlib import asynccontextmanager

from harbor.models.task.config import EnvironmentConfig, NetworkPolicy
from harbor.models.trial.paths import TrialPaths

from space.integrations.harbor import SpaceEnvironment

IMAGE = "python:3.12-slim"
LOG_DIRS = ["/logs/agent", "/logs/verifier", "/logs/artifacts"]


def environment_in(directory, files=None, config=None, **options):
    """`files` are those of the task's folder `environment`, and `config` is its table in task.toml."""
    (directory / "environment").mkdir(parents=True, exist_ok=True)
    for name, content in (files or {}).items():
        (directory / "environment" / name).write_bytes(content.encode())
    return SpaceEnvironment(
        environment_dir=directory / "environment",
        environment_name="task",
        session_id="task__1__env",
        trial_paths=TrialPaths(directory / "job/task__1"),
        task_env_config=EnvironmentConfig(**{"cpus": 1, "memory_mb": 512} | (config or {})),
        auto_mounts=[{"type": "bind", "source": str(directory), "target": each} for each in LOG_DIRS],
        **{"network_policy": NetworkPolicy(network_mode="no-network")} | options,
    )


@asynccontextmanager
async def started(environment, force_build=False):
    await environment.start(force_build)
    try:
        yield environment
    finally:
        await environment.stop(delete=True)


async def output_of(environment, command, **options):
    result = await environment.service_exec(command, timeout_sec=120, **options)
    assert result.return_code == 0, result
    return result.stdout
