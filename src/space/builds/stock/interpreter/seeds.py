"""Keeps the copies of a sandbox from drawing the same random numbers."""

import importlib
import random
import socket
from functools import wraps
from types import ModuleType
from typing import Any


class Seeds:
    def __init__(self) -> None:
        self._hostname = socket.gethostname()
        self._generators = [
            _Generator(random, "setstate"),
            _Generator(importlib.import_module("numpy.random"), "set_state"),
        ]

    def renew_if_cloned(self) -> None:
        if (hostname := socket.gethostname()) != self._hostname:
            self._hostname = hostname
            for generator in self._generators:
                generator.renew()


class _Generator:
    """A module's global one. Only its setters can tell whether the user chose its state."""

    def __init__(self, module: ModuleType, state_setter: str) -> None:
        self._is_chosen = False
        self._seed = module.seed
        for name in ("seed", state_setter):
            self._watch(module, name)

    def renew(self) -> None:
        if not self._is_chosen:
            self._seed()

    def _watch(self, module: ModuleType, name: str) -> None:
        @wraps(setter := getattr(module, name))
        def watched(*arguments: Any, **options: Any) -> None:
            setter(*arguments, **options)
            self._is_chosen = next(iter((*arguments, *options.values())), None) is not None

        watched.__module__, watched.__qualname__ = module.__name__, name  # Where pickle will look for it.
        setattr(module, name, watched)
