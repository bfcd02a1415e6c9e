"""Spells file calls for the agent of protocol version 1, which lives on in sandboxes that were saved with it.

That agent has a second name for each call below, which implies `is_privileged` and `with_details`. The host
sends that name to every agent, so it never has to ask for the version.
"""

import posixpath
import re

from space.guest.protocol import FileOp, Message

_PRIVILEGED_NAMES = {
    FileOp.STAT: "inspect",
    FileOp.LIST: "inspect_all",
    FileOp.WRITE: "put",
    FileOp.MAKE_DIRECTORY: "put_directory",
    FileOp.RENAME: "move",
}
ALIASES: dict[str, FileOp] = {name: op for op, name in _PRIVILEGED_NAMES.items()}

# A request that sets an option which version 1 would ignore asks for version 2, so an old agent refuses it.
_IGNORED_OPTIONS = {
    "describe": ["with_details"],
    "list_directory": ["with_details"],
    "write": ["with_details", "only_new", "attribute_prefix", "attributes"],
    "make_directory": ["with_details", "mode"],
    "rename": ["with_details"],
    "put": ["append"],
    "put_directory": ["owner"],
    "unpack": ["parents_mode", "is_layer"],
}
_OPTIONS_OF_VERSION_3 = {
    FileOp.LIST: ["after"],
    FileOp.PACK: ["exclude", "gitignore"],
    FileOp.RENAME: ["only_new"],
}


def names_home(arguments: Message) -> bool:
    """Whether a path may start at a home directory, which an older agent would take for one named `~`."""
    paths = (arguments.get(name, "") for name in ("path", "new_path"))
    return not arguments["is_privileged"] and any(re.match(r"~[\w.-]*(/|$)", path) for path in paths)


def file_request(op: FileOp, arguments: Message) -> Message:
    name = _PRIVILEGED_NAMES.get(op, op) if arguments["is_privileged"] else op
    request = arguments | {"call": name}
    if any(map(arguments.get, _IGNORED_OPTIONS.get(name, []))):
        request["version"] = 2
    if any(map(arguments.get, _OPTIONS_OF_VERSION_3.get(op, []))) or names_home(arguments):
        request["version"] = 3
    if name == "put":  # With `is_atomic`, version 1 would replace even a file under /proc or /sys.
        path = posixpath.normpath(posixpath.join(arguments["cwd"] or "", arguments["path"]))
        is_kernel_file = path.startswith("/") and path.lstrip("/").startswith(("proc/", "sys/"))
        request["is_atomic"] = bool(arguments["root"]) or not is_kernel_file
    if name == "unpack":
        request["mode"] = None  # Version 1 requires the field.
    return request
