"""The steps of a template build that need the host's files."""
