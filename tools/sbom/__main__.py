"""Prints a bill of materials, in CycloneDX 1.6."""

import argparse
import sys

from cyclonedx.output.json import JsonV1Dot6

from space.host.accounts import require_root
from space.host.terminal import Terminal
from space.images.builder import ImageBuilder
from space.model.errors import SpaceError
from space.settings import load_settings
from tools.sbom import guest, package


def main() -> None:
    parser = argparse.ArgumentParser(prog="bin/sbom", description=__doc__)
    parser.add_argument("subject", choices=["package", "guest"], type=str.lower)
    try:
        if parser.parse_args().subject == "package":
            bom = package.bill()
        else:
            require_root("reading the guest system")
            bom = guest.bill(ImageBuilder(load_settings(), Terminal().step))
    except SpaceError as error:
        sys.exit(f"bin/sbom: {error.message}")
    print(JsonV1Dot6(bom).output_as_string(indent=2))


main()
