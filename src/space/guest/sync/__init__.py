"""One side of a synced directory. The agent runs it in the guest, and the SDK on the user's machine."""
