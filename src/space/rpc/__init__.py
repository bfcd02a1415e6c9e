"""How the services talk to each other, on one host or across a cluster, and to the agent in a guest."""
