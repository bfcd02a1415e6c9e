"""Keeps a directory of the user's machine and its copy in a sandbox alike, where it cannot be shared live."""
