"""Machines: one runtime process each, with its cgroup, uid and network namespace."""
