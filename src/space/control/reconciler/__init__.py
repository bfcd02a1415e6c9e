"""Carries out operations: the loop, and what each kind of operation does."""
