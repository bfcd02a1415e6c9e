"""The sandboxes on this host, and the steps of their lifecycle."""
