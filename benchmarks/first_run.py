"""Times a first run, with no environment, data or cache, by the steps that it announces."""

import os
import re
import subprocess
import sys
import tempfile
import time

TARGET = 1.5
# The template is Debian's packages, downloaded and installed.
_FETCHING = re.compile("Downloading|Installing|Building the template base")


def main():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.chmod(scratch, 0o755)  # noqa: PTH101
        subprocess.run(["git", "clone", "--quiet", ".", f"{scratch}/clone"], check=True)
        space = f"{scratch}/clone/bin/space"
        env = os.environ | {"SPACE_DATA_DIR": f"{scratch}/data", "SPACE_CACHE_DIR": f"{scratch}/cache"}
        env |= {"SPACE_PORT": "0", "PIP_NO_CACHE_DIR": "1"}
        began = last = time.monotonic()
        under_way, fetching_s = set(), 0
        try:
            with subprocess.Popen(
                [space, "run", "--", "true"],
                env=env,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            ) as run:
                for line in run.stderr:
                    fetching_s += (time.monotonic() - last) * bool(under_way)
                    last = time.monotonic()
                    print(f"{last - began:6.1f} {line}", end="")
                    # pip's step announces no end.
                    under_way = {step for step in under_way if "Python packages" not in step}
                    if _FETCHING.match(line) and ": still working" not in line:
                        under_way ^= {re.sub(r"( \.\.\.|: done in .*)$", "", line.strip())}
            whole_s = time.monotonic() - began
        finally:
            subprocess.run([space, "down"], env=env, check=True)
    print(f"{whole_s:.1f} s, {fetching_s:.1f} s of them with a download or an install under way")
    print(f"A ratio of {whole_s / fetching_s:.2f}; the target is {TARGET}")
    return run.returncode or whole_s > TARGET * fetching_s


if __name__ == "__main__":
    sys.exit(main())
