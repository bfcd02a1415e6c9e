"""Keeps the gateways up to date with policies and secrets, and collects their logs."""
