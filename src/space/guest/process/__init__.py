"""Commands: starting them, their input and their output."""
