"""Makes the checkpoint of a sandbox whose Docker has a project's images.

Space's builder makes the images, so logins, mirrors and the build cache apply, and the sandbox needs no
registry. Docker gets only their files; their settings go into the Compose file.
"""

import secrets
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from space import AsyncClient, SpaceError
from space.client.options import SandboxOptions
from space.integrations.environments.images import Image, OnLog, digest_of
from space.integrations.environments.shared_calls import shared
from space.model.template import STOCK_NAMESPACE

_ROOTS = "/srv/space/images"
_IMPORT = f"""
set -e -o pipefail
for name; do tar --create --numeric-owner --directory "{_ROOTS}/$name" . | docker import - "$name"; done
"""


def docker_name(image: Image) -> str:
    return f"task-{digest_of(image.info.digest)}"


async def checkpoint_with(
    client: AsyncClient, images: Iterable[Image], size: SandboxOptions, on_log: OnLog
) -> str:
    """Returns the id of the checkpoint, which is made unless one has these images and this size."""
    templates = dict(sorted({docker_name(image): image.template for image in images}.items()))
    name = f"task-compose-{digest_of(list(templates), sorted(size.items()))}"

    async def find_or_make() -> str:
        if found := next((each for each in await client.snapshots() if each.name == name), None):
            return found.id
        on_log("Loading the images into Docker, which happens once.")
        lines = [f"COPY --from={STOCK_NAMESPACE}{source} / {_ROOTS}/{to}" for to, source in templates.items()]
        template = f"{name}-{secrets.token_hex(4)}"
        with tempfile.TemporaryDirectory() as context:
            Path(context, "Dockerfile").write_text("\n".join([f"FROM {STOCK_NAMESPACE}docker", *lines]))
            await client.templates.build(
                template, context, runtime=size.get("runtime"), disk_mib=size.get("disk_mib"), on_log=on_log
            )
        options: SandboxOptions = {**size, "max_lifetime": "6h"}
        try:
            async with await client.create(template, **options) as sandbox:
                (await sandbox.run(["/bin/bash", "-c", _IMPORT, "import", *templates], user="root")).check()
                return (await sandbox.checkpoint(name)).id
        finally:
            with suppress(SpaceError):  # The checkpoint keeps the files that it needs.
                await client.templates.delete(template)

    return await shared(name, find_or_make)
