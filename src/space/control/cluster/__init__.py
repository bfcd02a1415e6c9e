"""What the control plane does only when its nodes are on other hosts."""
