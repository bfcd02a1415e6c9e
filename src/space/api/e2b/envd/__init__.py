"""The API of envd, the daemon that E2B runs in each sandbox. Here its calls become the agent's."""
