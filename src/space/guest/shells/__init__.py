"""Persistent shells. Each call to one is an ordinary command, with its own streams and cgroup."""
