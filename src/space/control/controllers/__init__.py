"""Background loops that keep the database and the nodes in line."""
