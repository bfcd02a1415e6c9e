"""Calls from the host to the agent in a guest."""
