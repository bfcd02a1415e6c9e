"""Mutual TLS between hosts, and calls from a node to the controller."""
