"""Directories kept in an object store as chunks. docs/storage.md gives the format. All of it blocks."""
