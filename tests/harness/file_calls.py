"""Runs the guest agent's file handlers on the host."""

from contextlib import nullcontext


class FakeHost:
    """Stands in for a helper's connection, and keeps what is sent."""

    heartbeats = nullcontext

    def __init__(self):
        self.messages, self.data = [], b""

    def queue(self, *messages):
        self.messages += messages

    reply = queue

    def send(self, data):
        self.data += data


def make_tree(top, files):
    """`files` maps names to text or bytes. A name that ends in a slash is a directory."""
    for name, content in files.items():
        (path := top / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith("/"):
            path.mkdir(exist_ok=True)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
    return top
