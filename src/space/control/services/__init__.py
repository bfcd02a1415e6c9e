"""One service for each resource. Its methods are the use cases that both APIs and builds share."""
