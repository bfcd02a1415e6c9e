"""E2B's management API: the routes that take an API key."""
