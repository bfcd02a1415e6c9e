"""Shares directories of the host with a sandbox, live."""
