import time

PATIENCE_S = 240
"""Only ever reached by a failure, so it can allow for a guest in an emulated host."""


def eventually(condition, what):
    """The first true result of `condition`."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)
    return result
