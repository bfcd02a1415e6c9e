"""Sandboxes as tools of the Model Context Protocol. It uses only the SDK, as any client would."""
