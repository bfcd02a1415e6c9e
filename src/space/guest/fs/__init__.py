"""File calls. Each runs in a helper process, as the user that it names."""
