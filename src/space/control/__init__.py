"""The control plane: desired state in PostgreSQL, and the loops that make it true."""
