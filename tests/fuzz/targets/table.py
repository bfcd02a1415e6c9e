"""The table of targets, and the ways in which they read an input."""

TARGETS = {}
"""By name: the function, and inputs that it accepts."""


def target(*seeds):
    return lambda function: TARGETS.setdefault(function.__name__, (function, seeds))[0]


def as_text(data):
    return data.decode(errors="replace")


def in_pieces(data, size):
    return [data[at : at + size] for at in range(0, len(data), size)]
