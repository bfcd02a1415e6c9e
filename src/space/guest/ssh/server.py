"""Serves one SSH connection on standard input and output, as this command's user.

The API has authenticated whoever can write to that input, so sshd lets them in without a key or a password.
"""

import os
import sys
from contextlib import suppress
from pathlib import Path

from space.guest.accounts import homes_by_name, names_by_id
from space.guest.ssh import ROOT, STATE_VARIABLE, account_variables

# As root, sshd insists on both for its unprivileged half.
_PRIVSEP_DIRECTORY = Path("/run/sshd")
_PRIVSEP_ACCOUNT = "sshd:*:65534:65534::/:/bin/false"
_CONFIG = f"""
HostKey {{state}}/key
SetEnv {STATE_VARIABLE}={{state}}
SshdSessionPath {ROOT}/sshd-session
SshdAuthPath {ROOT}/sshd-auth
Subsystem sftp internal-sftp
PermitEmptyPasswords yes
PermitRootLogin yes
PubkeyAuthentication no
KbdInteractiveAuthentication no
AllowAgentForwarding no
PermitUserRC no
PrintLastLog no
PrintMotd no
LogLevel FATAL
MaxSessions 64
# This ends it if its client was killed, and in a fork, where it has none. Until then the sandbox is not idle.
ClientAliveInterval 30
ClientAliveCountMax 4
"""


def passwd_text(login: str, uid: int, gid: int, home: str, users: dict[str, str]) -> str:
    """The image's own users come first, so that a listing shows their names and not the login's."""
    homes = homes_by_name()
    others = [
        f"{name}:*:{number}:{number}::{homes.get(name, '/')}:/bin/false"
        for number, name in _usable(users, login, "sshd")
    ]
    return "\n".join([*others, f"{login}::{uid}:{gid}::{home}:{ROOT}/shell", _PRIVSEP_ACCOUNT, ""])


def group_text(login: str, gids: list[int], groups: dict[str, str]) -> str:
    """It leaves out `tty`, or sshd would give a terminal to that group, which only root may do."""
    return "".join(
        f"{name}:*:{number}:{login if number in gids else ''}\n" for number, name in _usable(groups, "tty")
    )


def _usable(names: dict[str, str], *left_out: str) -> list[tuple[int, str]]:
    """nss_wrapper rejects a whole file for one bad line."""
    return [
        (int(number), name)
        for number, name in names.items()
        if number.isascii() and number.isdigit() and len(number) < 10 and name and name not in left_out
    ]


def _start_directory(environ: bytes) -> Path:
    """The home, since scp sends `~/x` as `x`. A user who cannot enter it gets the working directory."""
    homes = (entry.removeprefix(b"HOME=") for entry in environ.split(b"\0") if entry.startswith(b"HOME=/"))
    home = os.fsdecode(next(homes, b""))
    return Path(home) if home and os.access(f"{home}/.", os.X_OK) else Path.cwd()


def _run(state: Path, program: str, *arguments: str) -> int:
    env = account_variables(str(state))
    pid = os.posix_spawn(f"{ROOT}/{program}", [program, *arguments], env)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(state: Path, login: str) -> int:
    # The script that starts this has the command's variables. It passes none on, since they could break it.
    (state / "environ").write_bytes(environ := Path(f"/proc/{os.getppid()}/environ").read_bytes())
    # sshd starts each session in the home. By way of a link, its path needs no quoting.
    (home := state / "home").symlink_to(_start_directory(environ))
    uid, gid = os.getuid(), os.getgid()
    (state / "passwd").write_text(passwd_text(login, uid, gid, str(home), names_by_id("passwd")))
    (state / "group").write_text(group_text(login, os.getgroups(), names_by_id("group")))
    (config := state / "config").write_text(_CONFIG.format(state=state))
    if uid == 0:
        _PRIVSEP_DIRECTORY.mkdir(0o755, parents=True, exist_ok=True)
    # The protocol needs a host key. No client keeps or trusts it.
    keygen = ("-q", "-t", "ed25519", "-N", "", "-C", "", "-f", f"{state}/key")
    return _run(state, "ssh-keygen", *keygen) or _run(state, "sshd", "-i", "-e", "-f", str(config))


def main(login: str) -> int:
    state = Path(f"/dev/shm/.space-ssh-{os.urandom(8).hex()}")
    try:
        state.mkdir(0o700)
        return _serve(state, login)
    except OSError as error:
        print(error, file=sys.stderr)
        return 1
    finally:
        with suppress(OSError):
            for path in state.iterdir():
                path.unlink()
            state.rmdir()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
