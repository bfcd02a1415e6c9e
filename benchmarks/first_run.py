"""Times a first run, with no environment, data or cache, by the steps that it announces."""

import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import pairwise

TARGET = 1.5
# The template is Debian's packages, downloaded and installed.
_FETCHING = re.compile("Downloading|Installing|Building the template base")


def fetching_seconds(output):
    """A step that fails announces no end, and counts for nothing."""
    spans = []
    for (at_s, line), (next_s, _) in pairwise(output):
        if line.startswith("Installing the Python packages"):  # Nor does pip's, which runs alone.
            spans.append((at_s, next_s))
        elif _FETCHING.match(line) and (done := re.search(r": done in ([\d.]+) s$", line)):
            spans.append((at_s - float(done[1]), at_s))
    total_s = reached_s = 0
    for begin_s, end_s in sorted(spans):
        total_s += max(end_s - max(begin_s, reached_s), 0)
        reached_s = max(reached_s, end_s)
    return total_s


def main():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        os.chmod(scratch, 0o755)  # noqa: PTH101
        subprocess.run(["git", "clone", "--quiet", ".", f"{scratch}/clone"], check=True)
        space = f"{scratch}/clone/bin/space"
        env = os.environ | {"SPACE_DATA_DIR": f"{scratch}/data", "SPACE_CACHE_DIR": f"{scratch}/cache"}
        env |= {"SPACE_PORT": "0", "PIP_NO_CACHE_DIR": "1"}
        began, output = time.monotonic(), []
        try:
            with subprocess.Popen(
                [space, "run", "--", "true"],
                env=env,
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
            ) as run:
                for line in run.stderr:
                    output.append((at_s := time.monotonic() - began, line.strip()))
                    print(f"{at_s:6.1f} {line}", end="")
            whole_s = time.monotonic() - began
        finally:
            subprocess.run([space, "down"], env=env, check=True)
    fetching_s = fetching_seconds(output)
    print(f"{whole_s:.1f} s, {fetching_s:.1f} s of them with a download or an install under way")
    print(f"A ratio of {whole_s / fetching_s:.2f}; the target is {TARGET}")
    return run.returncode or whole_s > TARGET * fetching_s


if __name__ == "__main__":
    sys.exit(main())
