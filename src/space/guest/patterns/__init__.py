"""Glob and `.gitignore` patterns. The SDK uses them too, so they must work on any operating system."""
