"""One machine: a runtime process with its cgroup, uid, network namespace and console."""
