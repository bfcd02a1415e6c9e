"""The egress gateway: DNS and every outbound connection. It has no database and no privileges."""
