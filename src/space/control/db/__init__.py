"""Connections, migrations, and the queries for each table."""
