"""How the services talk to a worker, and to the agent in a guest."""
