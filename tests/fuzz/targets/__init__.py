"""Each parser that we wrote, as a function of bytes that raises only if the parser is at fault."""

from tests.fuzz.targets import api, dataplane, gateway, images, model
from tests.fuzz.targets.table import TARGETS

__all__ = ["TARGETS", "api", "dataplane", "gateway", "images", "model"]
