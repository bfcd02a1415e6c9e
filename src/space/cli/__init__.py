"""The `space` command. Each command imports what it needs when it runs, so that the rest start quickly."""
