"""Builds what guests are made of, and keeps it by content."""
