"""The control plane's side of egress: secrets, the audit log, and keeping the gateway informed."""
