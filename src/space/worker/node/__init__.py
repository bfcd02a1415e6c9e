"""This host as a whole: its capacity, its environments, its lease in a cluster, and the machines it runs."""
