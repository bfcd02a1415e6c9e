"""File calls. Each runs in a fork of the agent, as the user that it names."""
