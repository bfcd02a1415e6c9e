"""Calls from the control plane to a worker."""
