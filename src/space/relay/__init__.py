"""A node's link to its cluster. It is unprivileged, so that the worker never reads from the network."""
