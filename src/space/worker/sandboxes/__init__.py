"""The sandboxes on this host: their lifecycle, their volumes and their use of the disk."""
