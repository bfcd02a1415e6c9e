"""This host as a whole: its capacity, its environments and its lease in a cluster."""
