"""Directories for the tests of host mounts."""

import os

TENANT = "mounting"
"""The organization that has a root of its own on the shared server."""


def mount_roots_in(directory):
    for name in ("operators", "tenant", "readable"):
        (directory / name).mkdir(exist_ok=True)
    return [
        str(directory / "operators"),
        f"{directory / 'readable'}:ro",
        {"path": str(directory / "tenant"), "organization": TENANT},
    ]


def write_tree(top, files):
    """A name that ends with a slash is a directory, and content that begins with `->` is a link."""
    for name, content in files.items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir(exist_ok=True)
        elif content.startswith("->"):
            path.symlink_to(content[2:])
        else:
            path.write_text(content)
    return top


def read_tree(top):
    """The reverse of `write_tree`. It lists only those directories that are empty."""
    found = {}
    for directory, directories, files in os.walk(top):
        for path in (top / directory / name for name in (*directories, *files)):
            name = str(path.relative_to(top))
            if path.is_symlink():
                found[name] = f"->{path.readlink()}"
            elif path.is_file():
                found[name] = path.read_text()
            elif path.is_dir() and not any(path.iterdir()):
                found[f"{name}/"] = ""
    return found
