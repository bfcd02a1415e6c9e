"""The Python SDK. `space` offers the same names."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from space.client.exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # On first use, so that `space exec` pays only for the few modules that it needs.
        from importlib import import_module

        if name[:1].isupper() or name in ("__all__", "credential", "policy"):
            return getattr(import_module("space.client.exports"), name)
        raise AttributeError(f"module 'space.client' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
