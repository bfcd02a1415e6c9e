"""What the agent does differently on a Linux kernel and on gVisor's."""
