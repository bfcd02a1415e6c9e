"""What a sandbox may reach, and which secrets go with its requests."""
