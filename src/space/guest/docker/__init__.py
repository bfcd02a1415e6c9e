"""Docker inside a sandbox. The template brings Docker's programs, and the agent runs them."""

MARKER = "/etc/space/docker"
"""A template that has this file asks for Docker."""

CGROUP_PARENT = "/workload/docker"
"""Holds the daemon and the containers, so that the workload's limits and freezes apply to them."""
