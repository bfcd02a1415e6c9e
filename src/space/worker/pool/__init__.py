"""Base snapshots, and the warm pools that are restored from them."""
