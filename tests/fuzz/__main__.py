"""Runs one target under atheris. `bin/fuzz` calls it."""

import logging
import os
import pwd
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["space"]):
    from tests.fuzz.targets import TARGETS

if len(sys.argv) < 2:
    sys.exit(print(*TARGETS))
logging.disable()
name, *options = sys.argv[1:]
function, seeds = TARGETS[name]
if os.geteuid() == 0:  # A flaw that is found must not write to the host as root.
    os.setuid(pwd.getpwnam("nobody").pw_uid)
with tempfile.TemporaryDirectory() as corpus:
    for number, seed in enumerate(seeds):
        Path(corpus, str(number)).write_bytes(seed)
    found = f"-artifact_prefix={tempfile.gettempdir()}/space-fuzz-{name}-"
    atheris.Setup([name, corpus, found, "-timeout=10", "-max_len=8192", *options], function)
    atheris.Fuzz()
