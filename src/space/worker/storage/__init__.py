"""Disks, templates and snapshots, on this host and in the object store."""
