"""Checks each locked Python package's licence against the list in pyproject.toml."""

import functools
import re
import sys
import tomllib
from collections.abc import Collection, Iterable
from importlib.metadata import Distribution, distribution
from typing import Any

from license_expression import ExpressionError, Licensing, get_spdx_licensing

from tools import ROOT, locks

# For packages whose metadata is older than `License-Expression`.
_CLASSIFIERS = {
    "Apache Software License": "Apache-2.0",
    "BSD License": "LicenseRef-BSD",  # It does not say which.
    "ISC License (ISCL)": "ISC",
    "MIT License": "MIT",
    "Mozilla Public License 2.0 (MPL 2.0)": "MPL-2.0",
    "Python Software Foundation License": "PSF-2.0",
}
_spdx = functools.cache(get_spdx_licensing)


def licence_of(package: Distribution) -> str | None:
    """Returns a package's licence as an SPDX expression."""
    metadata = package.metadata
    if expression := metadata.get_all("License-Expression"):
        return str(expression[0])
    for text in metadata.get_all("License", []):
        if re.fullmatch(r"[\w.+-]+", text) and not _spdx().validate(text).errors:
            return str(_spdx().parse(text))
    named = [
        classifier.rpartition(" :: ")[2]
        for classifier in metadata.get_all("Classifier", [])
        if classifier.startswith("License ::") and not classifier.endswith(("OSI Approved", "DFSG approved"))
    ]
    if not named or not set(named) <= _CLASSIFIERS.keys():
        return None
    # Several may be a choice, but nothing says so.
    return " AND ".join(_CLASSIFIERS[name] for name in named)


def refusals(packages: Iterable[Distribution], allowed: Collection[str]) -> list[str]:
    found = []
    for package in packages:
        licence = licence_of(package)
        try:
            is_allowed = licence is not None and _is_allowed(Licensing().parse(licence), allowed)
        except ExpressionError:
            is_allowed = False
        if not is_allowed:
            found.append(f"{package.name} {package.version}: {licence or 'no licence that is recognized'}")
    return found


def _is_allowed(expression: Any, allowed: Collection[str]) -> bool:
    if expression.isliteral:
        return str(expression) in allowed
    verdicts = (_is_allowed(part, allowed) for part in expression.args)
    return any(verdicts) if expression.operator.strip() == "OR" else all(verdicts)


def main() -> None:
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["licences"]["allowed"]
    names = locks.versions(locks.RUNTIME) | locks.versions(locks.DEVELOPMENT)
    if found := refusals(map(distribution, names), allowed):
        sys.exit("\n".join(["Not allowed by [tool.licences] in pyproject.toml:", *found]))
    print(f"The licences of {len(names)} packages are allowed.")


if __name__ == "__main__":
    main()
