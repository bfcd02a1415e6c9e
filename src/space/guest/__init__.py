"""The agent that runs inside every sandbox. It may import only the standard library and itself."""
