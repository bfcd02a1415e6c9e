"""The control plane's side of egress: the keyring, and keeping the gateways up to date."""
