"""Fetches the URLs of ADD. A sandbox does it, so the build's policy applies and the egress log has it."""

import dataclasses
from importlib.resources import files

from space.builds.commands import run_command
from space.builds.workspace import BuildWorkspace, StageRoot
from space.control.records.builds import CachedStep
from space.model.digests import digest_of
from space.model.dockerfile.steps import Download, GitCheckout
from space.model.egress.policy import Policy
from space.model.template import DEFAULT_TEMPLATE
from space.rpc.agent.client import CommandSpec
from space.rpc.agent.files import FilesClient

FETCHED = "fetched"
"""The directory of the result that has the files. At its top, a name such as `dev` would be left out."""

_TOP = "/var/tmp/add"


async def fetch(workspace: BuildWorkspace, remote: Download | GitCheckout, policy: Policy) -> StageRoot:
    """Downloads again in each build, unless a checksum pins the content."""
    is_pinned = remote.sha256 if isinstance(remote, Download) else len(remote.commit_prefix) >= 40
    key = digest_of(["fetched", dataclasses.asdict(remote)])
    if is_pinned and (cached := await workspace.find_cached(key)) and cached.digest:
        return await workspace.root(cached.digest)
    base, _ = await workspace.services.templates.resolve(DEFAULT_TEMPLATE)
    async with workspace.sandbox(CachedStep(digest=base), policy) as sandbox_id:
        await FilesClient(workspace.services.guests.agent(sandbox_id)).make_directory(f"{_TOP}/{FETCHED}")
        await run_command(workspace, sandbox_id, _command(remote), "ADD's download")
        root = await workspace.export(sandbox_id, _TOP)
    if is_pinned:
        await workspace.cache(key, CachedStep(digest=root.digest))
    return root


def _command(remote: Download | GitCheckout) -> CommandSpec:
    if isinstance(remote, Download):
        name, env = "download", {"NAME": remote.name, "SHA256": remote.sha256}
    else:
        name, env = "checkout", {"REF": remote.ref, "COMMIT_PREFIX": remote.commit_prefix}
        env["HAS_SUBMODULES"] = "1" * remote.has_submodules
        env["KEEPS_GIT_DIRECTORY"] = "1" * remote.keeps_git_directory
    script = files(__package__).joinpath(f"scripts/{name}.sh").read_text()
    return CommandSpec(
        ["/bin/sh", "-c", script], env | {"URL": remote.url}, f"{_TOP}/{FETCHED}", "root", None
    )
