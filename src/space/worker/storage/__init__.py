"""Disks, snapshots and volumes, on this host and in the object store."""
