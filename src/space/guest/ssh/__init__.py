"""OpenSSH's server for one connection, as an ordinary command. The agent itself never imports this."""

ROOT = "/.space/ssh"
"""Where `images/ssh.py` puts the programs."""
STATE_VARIABLE = "SPACE_SSH_STATE"
"""Tells a session the directory of its connection."""


def account_variables(state: str) -> dict[str, str]:
    """Makes the programs under `ROOT` read the connection's users and groups, and not the image's."""
    return {"NSS_WRAPPER_PASSWD": f"{state}/passwd", "NSS_WRAPPER_GROUP": f"{state}/group"}
