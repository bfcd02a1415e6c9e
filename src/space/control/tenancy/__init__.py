"""Derived tokens, and the audit log."""
