"""Space runs untrusted code in sandboxes. The names here are the Python SDK.

with Sandbox.create() as sandbox:
    print(sandbox.run("echo hello").stdout)
"""

from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from space.client.exports import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        # On first use, so that the services and `space --help` do not pay for the HTTP client.
        from importlib import import_module

        if name[:1].isupper() or name in ("__all__", "credential", "policy"):
            return getattr(import_module("space.client"), name)
        raise AttributeError(f"module 'space' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*globals(), *__getattr__("__all__")]
