"""What each long-running process does around its own work."""

import logging
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from space.model.errors import SpaceError


@contextmanager
def as_service() -> Iterator[None]:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    logging.getLogger("httpx2").setLevel(logging.WARNING)  # Below that it logs each call to Kubernetes.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    try:
        yield
    except SpaceError as error:
        # One line, since `space up` shows the log's last.
        sys.exit(" ".join([*error.message.split(), *error.details.get("hint", "").split()]))
