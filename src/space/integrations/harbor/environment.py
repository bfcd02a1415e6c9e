"""Harbor's environment interface, over a running Compose project."""

import asyncio
import codecs
import posixpath
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from harbor.constants import MAIN_SERVICE_NAME
from harbor.environments.base import BaseEnvironment, ExecResult, OutputCallback, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import require_agent_environment_definition
from harbor.models.task.config import NetworkPolicy
from harbor.models.trial.config import ResourceMode

from space import AsyncClient, Client, InvalidRequest, OperationFailed, Output, SpaceError, policy
from space.integrations.environments import Options, Prepared, Running, Service, ServiceDown, prepare
from space.integrations.environments.service import OnOutput
from space.integrations.harbor.clients import shared_client
from space.integrations.harbor.definition import Definition
from space.integrations.harbor.network import policy_for
from space.integrations.harbor.options import SpaceOptions


class SpaceEnvironment(BaseEnvironment):
    """Runs each trial in a sandbox. It finds the server as the SDK does."""

    options_model = SpaceOptions
    options: SpaceOptions

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cleanup = AsyncExitStack()
        self._running = Running()
        self._profiles: list[str] = []

    @staticmethod
    def type() -> str:
        return "space"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        """A host promises more than it has, so a size is a limit and not a reservation."""
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        try:
            with Client() as client:
                client.egress_profiles()
        except SpaceError as error:
            raise SystemExit(f"Cannot use Space: {error}") from None

    def _validate_definition(self) -> None:
        if self._host_mounts:
            raise ValueError("The space environment does not support --mounts.")
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    async def start(self, force_build: bool) -> None:
        try:
            client = await self._cleanup.enter_async_context(shared_client())
            self._profiles = list(await client.egress_profiles())
            prepared = await self._prepare(client, force_build)
            trial_dir = self.trial_paths.trial_dir.absolute()
            metadata = {"harbor_job": trial_dir.parent.name, "harbor_trial": trial_dir.name}
            self._running = await prepared.start(client, metadata=metadata)
            self.logger.debug(f"Started the sandbox {self._service(None).sandbox.id}")
            await self._upload_environment_dir_after_start()  # First, since it may create the workdir.
            made = await self.ensure_dirs(self._mount_targets(writable_only=True))
            if made and made.return_code:
                raise RuntimeError(f"Cannot create the log directories with bash: {made.stderr}")
        except BaseException:
            await self.stop(delete=True)
            raise

    async def stop(self, delete: bool) -> None:
        running, self._running = self._running, Running()
        async with self._cleanup:
            if delete:
                await running.delete()
                return
            for sandbox in running.sandboxes:
                await sandbox.stop()
                self.logger.info(f"Kept the sandbox {sandbox.id}. `space start` boots it again.")

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env, user = cwd or self.task_env_config.workdir, self._merge_env(env), self._resolve_user(user)
        return await self._run(None, ["bash", "-c", command], cwd, env, timeout_sec, user)

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Another service may lack bash, and gets none of the main one's directory, variables and user."""
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await self._run(service, ["sh", "-c", command], cwd, env, timeout_sec, user)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        """As with `docker cp`, the target can be a directory to put the file in."""
        main, target = self._service(None), self._path(None, target_path)
        inside = posixpath.join(target, Path(source_path).name)
        try:
            await main.upload(source_path, inside if target.endswith("/") else target)
        except IsADirectoryError:
            await main.upload(source_path, inside)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._service(None).upload(source_dir, self._path(None, target_dir))

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await self._service(service).download(self._path(service, source_path), target_path)

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await self._service(service).download(self._path(service, source_dir), target_dir)

    async def stop_service(self, service: str) -> None:
        await self._service(service).stop()

    async def attach(self) -> None:
        """It waits for the shell, and does not become it, so that Harbor still deletes the sandbox."""
        argv = self._service(None).shell_command(_text_of(self.default_user))
        await (await asyncio.create_subprocess_exec(*argv)).wait()

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        self._service(None)  # It raises if there is no sandbox to enforce the policy.
        await self._running.set_network_policy(self._policy_for(network_policy))

    async def _prepare(self, client: AsyncClient, force_build: bool) -> Prepared:
        cpus, memory_mb = self._effective_cpus, self._effective_memory_mb
        storage_mb = self._effective_storage_mb
        definition = Definition(
            directory=self.environment_dir.absolute(),
            image=self.task_env_config.docker_image,
            extra_files=self.extra_docker_compose_paths,
            env=self._startup_env(),
            cpus=cpus,
            memory_mb=memory_mb,
            log_dirs=self._mount_targets(),
        )
        try:
            project = definition.load(force_build=force_build)
            options = Options(
                network_policy=self._policy_for(self.network_policy),
                build_network_policy=policy(self.options.build_allow),
                runtime=self.options.runtime,
                # gVisor ignores a container's own limits, so one that was insisted on is the whole sandbox's.
                vcpu=int(cpus) if cpus and self._resource_mode("cpu") == ResourceMode.LIMIT else None,
                memory_mib=memory_mb if self._resource_mode("memory") == ResourceMode.LIMIT else None,
                disk_mib=storage_mb,
                queue_timeout=self.options.max_lifetime,  # Harbor's own timeout ends the wait.
                max_lifetime=self.options.max_lifetime,
            )
            prepared = await prepare(
                client, project, options, force_build=force_build, on_log=self.logger.debug
            )
        except (InvalidRequest, OperationFailed) as error:
            raise SandboxBuildFailedError(f"{self.environment_name}: {error}") from error
        if not storage_mb or project.needs_docker:
            return prepared
        # As under Docker, the image does not count against the task's storage.
        image_mib = max(image.info.size_mib or 0 for image in prepared.images.values())
        return replace(prepared, options=replace(prepared.options, disk_mib=storage_mb + image_mib))

    async def _run(
        self,
        service: str | None,
        argv: list[str],
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str | int | None,
    ) -> ExecResult:
        callback = self._output_callback()
        result = await self._service(service).run(
            argv,
            cwd=cwd,
            env=env,
            user=_text_of(user),
            timeout=timeout_sec,
            on_output=_as_text(callback) if callback else None,
        )
        if result.status == "timed_out":  # What Harbor's Docker environment raises.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds")
        if result.reason or result.truncated:
            self.logger.warning(
                "A command ran out of memory" if result.reason else "A command's output was cut"
            )
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    def _service(self, name: str | None) -> Service:
        name = name or MAIN_SERVICE_NAME
        if name not in self._running.services:
            raise ServiceDown(f"the service {name} is not running")
        return self._running.services[name]

    def _path(self, service: str | None, path: str) -> str:
        """A relative path starts where that service's commands do."""
        workdir = self.task_env_config.workdir if self.is_main_service(service) else None
        return posixpath.join(workdir or "", path)

    def _policy_for(self, network: NetworkPolicy) -> dict[str, Any]:
        return policy_for(network, self.options.credentials, self._profiles)


def _text_of(user: str | int | None) -> str | None:
    return None if user is None else str(user)


def _as_text(callback: OutputCallback) -> OnOutput:
    """A character can be split between two pieces of output."""
    decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in ("stdout", "stderr")}

    async def on_output(output: Output) -> None:
        if text := decoders[output.stream].decode(output.data):
            await callback(text, output.stream)

    return on_output
