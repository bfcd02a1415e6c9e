"""Picks the node that a sandbox runs on, and keeps the warm pools."""
