"""Thin wrappers over what the host kernel and its tools offer. They know nothing of sandboxes."""
