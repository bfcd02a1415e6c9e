"""Asks a database of vulnerabilities about each locked Python package. Other options go to pip-audit."""

import argparse
import subprocess
import sys
from pathlib import Path

from tools import locks


def main() -> None:
    parser = argparse.ArgumentParser(prog="bin/audit", description=__doc__, allow_abbrev=False)
    parser.add_argument("--lock", type=Path, action="append", help="only this lock file; by default all")
    options, others = parser.parse_known_args()
    # With no pip, nothing is downloaded, built or run. A package that cannot be audited is a failure.
    command = [sys.executable, "-m", "pip_audit", "--disable-pip", "--require-hashes", "--strict"]
    command += ["--progress-spinner=off", "--vulnerability-service=osv", *others]
    failed = []
    # One at a time, since two may pin different versions of a package.
    for lock in options.lock or locks.every():
        print(f"Auditing {lock}", file=sys.stderr)
        if subprocess.run([*command, "--requirement", lock], check=False).returncode:
            failed.append(str(lock))
    if failed:
        sys.exit(f"bin/audit: vulnerable, or could not be audited: {', '.join(failed)}")


if __name__ == "__main__":
    main()
