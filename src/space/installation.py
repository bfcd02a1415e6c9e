"""Where one installation keeps its files. Light enough for the SDK to import."""

import hashlib
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from space.model.errors import HostError, ServiceUnavailable

if TYPE_CHECKING:
    if sys.platform == "win32":
        struct_group = Any
    else:
        from grp import struct_group

DEFAULT_DATA_DIR = Path("/var/lib/space")
DEFAULT_CONFIG_FILE = Path("/etc/space/space.toml")
RUNTIME_ROOT = Path("/run/space")
DEFAULT_GROUP = "space"


@cache
def is_rootless() -> bool:
    """Whether this process is root only in a user namespace of one id, as all of a private server's are."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return False
    with suppress(FileNotFoundError):  # The kernel has no user namespaces.
        return Path("/proc/self/uid_map").read_bytes().split()[::2] == [b"0", b"1"]
    return False


def private_data_dir() -> Path:
    return _users_directory("XDG_DATA_HOME", "~/.local/share")


def find_group(name: str | None) -> "struct_group | None":
    """Returns the group whose members may use root's server. A user's own group of that name is not one."""
    if sys.platform == "win32" or not name or name.lower() == "off":
        return None
    import grp
    import pwd

    group = None
    with suppress(KeyError):
        group = grp.getgrnam(name)
        return None if pwd.getpwnam(name).pw_gid == group.gr_gid else group
    return group


def decode_text(raw: bytes) -> str:
    """Decodes a file as editors and shells save it: UTF-8, with or without a BOM, or UTF-16."""
    return raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


def read_config(*, is_private: bool = False) -> dict[str, Any]:
    """Reads the settings file: `SPACE_CONFIG`, or the default one if it exists."""
    named, own = os.environ.get("SPACE_CONFIG"), _users_directory("XDG_CONFIG_HOME", "~/.config")
    path = Path(named or (own / "space.toml" if is_private or is_rootless() else DEFAULT_CONFIG_FILE))
    if not named and not os.access(path, os.R_OK):
        return {}
    # Here, since a command that finds its server without the file starts sooner.
    import tomllib

    from space.model.setting_names import normalized

    try:
        table = tomllib.loads("\n".join(decode_text(path.read_bytes()).splitlines()))
    except OSError as error:
        raise HostError(f"cannot read the settings file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise HostError(f"{path} is not UTF-8 text") from None
    except tomllib.TOMLDecodeError as error:
        raise HostError(f"{path} is not valid TOML: {error}") from None
    names = list(map(normalized, table))
    if duplicate := next((name for name in names if names.count(name) > 1), None):
        raise HostError(f"setting {duplicate} is given twice in {path}, in different spellings")
    return dict(zip(names, table.values(), strict=True))


@dataclass(frozen=True)
class Installation:
    data_dir: Path
    is_private: bool = field(default_factory=is_rootless)
    """Whether it belongs to a user who is not root, and runs without root."""

    @classmethod
    def configured(cls, *, has_key: bool = False) -> Self:
        """Returns root's for whoever is in its group or has an API key, and otherwise the user's own."""
        if sys.platform != "linux":  # On Windows, any user could put a URL where a server's would be.
            raise ServiceUnavailable(
                "no server is configured, and one runs only on Linux: set SPACE_API_URL and SPACE_API_KEY"
            )
        if os.geteuid() == 0:
            return cls._named(is_private=is_rootless())
        shared, own = cls._named(is_private=False), cls._named(is_private=True)
        if shared.data_dir == own.data_dir:
            return shared if shared._is_roots() else own
        if not os.environ.get("SPACE_API_URL"):  # Or else the key is for that server.
            has_key = has_key or any(map(os.environ.get, ("SPACE_API_KEY", "SPACE_API_TOKEN")))
        return shared if shared._is_roots() and (has_key or _is_member()) and not own.is_up() else own

    @classmethod
    def _named(cls, *, is_private: bool) -> Self:
        default = private_data_dir() if is_private else DEFAULT_DATA_DIR
        named = os.environ.get("SPACE_DATA_DIR") or read_config(is_private=is_private).get("data_dir")
        return cls(Path(os.path.expanduser(str(named or default))).resolve(), is_private)  # noqa: PTH111

    def _is_roots(self) -> bool:
        with suppress(OSError):
            return self.runtime_dir.exists() or self.data_dir.stat().st_uid == 0
        return False

    @property
    def id(self) -> str:
        return hashlib.sha256(bytes(self.data_dir)).hexdigest()[:12]

    @property
    def runtime_dir(self) -> Path:
        """State that lasts until `space down`. Root's is not under `data_dir`, as socket paths must be short.

        A user has no other place that is private, always exists, and outlasts a logout.
        """
        return self.data_dir / "run" if self.is_private else RUNTIME_ROOT / self.id

    @property
    def url_file(self) -> Path:
        """The server's URL. It exists once the server is ready, and is empty on a host that has no api."""
        return self.runtime_dir / "url"

    def is_up(self) -> bool:
        """The supervisor keeps the URL file locked, so one left by a crash does not count."""
        return _is_locked(self.url_file)

    @property
    def stopping_lock(self) -> Path:
        """Held by `space down`. Meanwhile the worker starts no machine."""
        return self.runtime_dir / "stopping.lock"

    def is_stopping(self) -> bool:
        return _is_locked(self.stopping_lock)

    @property
    def files_only_dir(self) -> Path:
        """For `space down`: a file for each sandbox whose processes could not be saved, which says why."""
        return self.runtime_dir / "files-only"

    @property
    def worker_socket(self) -> Path:
        return self.runtime_dir / "worker" / "socket"

    @property
    def gateway_socket(self) -> Path:
        return self.runtime_dir / "gateway" / "socket"

    @property
    def database_socket_dir(self) -> Path:
        return self.runtime_dir / "postgres"

    @property
    def database_url_file(self) -> Path:
        """The database's URL, for root's commands, which may not have the server's settings."""
        return self.runtime_dir / "database-url"

    @property
    def api_key_file(self) -> Path:
        return self.data_dir / "api-key"

    @property
    def group_key_file(self) -> Path:
        """The API key of the group's members, who alone can read it."""
        return self.runtime_dir / "group-key"

    @property
    def group_key_id_file(self) -> Path:
        """Names that key, so that the next start can revoke it."""
        return self.data_dir / "group-key-id"

    @property
    def default_group_file(self) -> Path:
        """Exists if the installation began with groups, or has seen the host without the default one."""
        return self.data_dir / "admits-default-group"

    @property
    def keyring_file(self) -> Path:
        return self.data_dir / "keys" / "secrets.json"

    @property
    def authority_file(self) -> Path:
        """The key and the certificate of the gateway's authority."""
        return self.data_dir / "authority.pem"

    def certificate(self) -> str:
        return "".join(self.authority_file.read_text().rpartition("-----BEGIN CERTIFICATE-----")[1:])

    @property
    def cluster_authority_file(self) -> Path:
        """The key and certificate that sign every member's. Only a host with an api has them."""
        return self.data_dir / "keys" / "cluster.pem"

    @property
    def membership_file(self) -> Path:
        """The node's own certificate, in the one directory that its relay may write to."""
        return self.data_dir / "node" / "membership.json"

    @property
    def is_joined(self) -> bool:
        """Whether this host is only a node, in a cluster whose api is elsewhere."""
        return self.cluster_file.exists()

    @property
    def cluster_file(self) -> Path:
        """Records which cluster this host has joined."""
        return self.data_dir / "cluster.json"

    @property
    def catalog_file(self) -> Path:
        return self.data_dir / "catalog.json"

    @property
    def artifacts_dir(self) -> Path:
        return self.data_dir / "artifacts"

    @property
    def artifacts_lock(self) -> Path:
        """Held while artifacts are added that the catalog does not name yet."""
        return self.data_dir / "artifacts.lock"

    @property
    def environments_dir(self) -> Path:
        return self.data_dir / "environments"

    @property
    def templates_dir(self) -> Path:
        return self.data_dir / "templates"

    @property
    def xterm_dir(self) -> Path:
        """The console's terminal. It is empty if set-up could not get that."""
        return self.data_dir / "xterm"

    @property
    def objects_dir(self) -> Path:
        """The object store, unless the settings name another."""
        return self.data_dir / "objects"

    @property
    def database_dir(self) -> Path:
        return self.data_dir / "postgres"

    @property
    def log_dir(self) -> Path:
        return self.data_dir / "log"

    @property
    def store_dir(self) -> Path:
        """Disks and snapshots, on a filesystem that can clone files."""
        return self.data_dir / "store"


def _users_directory(variable: str, default: str) -> Path:
    # Path.home() raises for a user who has none.
    return Path(os.environ.get(variable) or os.path.expanduser(default), "space")  # noqa: PTH111


def _is_member() -> bool:
    name = os.environ.get("SPACE_GROUP") or read_config().get("group", DEFAULT_GROUP)
    group = find_group(str(name))
    return sys.platform != "win32" and group is not None and group.gr_gid in (os.getegid(), *os.getgroups())


def _is_locked(path: Path) -> bool:
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        pass
    return False
