"""Template builds: they pull images, and run each step in a sandbox."""
