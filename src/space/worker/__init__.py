"""The one privileged service: a host's runtimes, disks, namespaces, snapshots and pools."""
