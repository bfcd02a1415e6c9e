"""Files and trees that environments are made of, named by their content."""

import shutil
from pathlib import Path

from space.linux import files
from space.model.digests import digest_of, hex_of
from space.model.environment import Environment, MissingArtifacts


class Artifacts:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def path(self, digest: str) -> Path:
        return self._directory / hex_of(digest)

    def add(self, source: Path) -> str:
        digest = digest_path(source)
        target = self.path(digest)
        if target.exists() and digest_path(target) != digest:
            files.remove(target)
        if not target.exists():
            # A copy, not a link: damage to the cache must not reach an installation, nor the reverse.
            with files.building(target) as partial:
                if source.is_dir():
                    shutil.copytree(source, partial, symlinks=True)
                else:
                    shutil.copy(source, partial)
        return digest

    def keep_only(self, digests: set[str]) -> None:
        for path in set(self._directory.glob("*")) - set(map(self.path, digests)):
            files.remove(path)

    def check(self, environment: Environment) -> None:
        for digest in environment.artifacts:
            if not self.path(digest).exists():
                raise MissingArtifacts(f"artifact {digest} of runtime {environment.runtime.name} is missing")
            if digest_path(self.path(digest)) != digest:
                raise MissingArtifacts(
                    f"artifact {digest} of runtime {environment.runtime.name} has been altered"
                )


def digest_path(path: Path) -> str:
    """Returns the digest of a file or a tree's listing. Stored names depend on it, so it never changes."""
    if not path.is_dir():
        return files.digest_file(path)
    return digest_of({entry.relative_to(path).as_posix(): _describe(entry) for entry in path.rglob("*")})


def _describe(entry: Path) -> str:
    if entry.is_symlink():
        return f"link {entry.readlink()}"
    if entry.is_dir():
        return "directory"
    return f"{'program' if entry.stat().st_mode & 0o100 else 'file'} {files.digest_file(entry)}"
