"""The TypeScript SDK as a user gets it: packed, installed in a clean folder, and compiled against."""

import doctest
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.harness import node
from tools import ROOT
from tools.typescript import SDK

_PAGES = {"guide": ROOT / "docs/typescript.md", "readme": SDK / "README.md"}
_TIMEOUT_S = 500
# As strict as a user may be. It checks the package's declarations too, and has no types of `ws`.
_COMPILER = {
    "strict": True,
    "exactOptionalPropertyTypes": True,
    "noUncheckedIndexedAccess": True,
    "skipDefaultLibCheck": True,
    "module": "nodenext",
    "target": "es2022",
    "lib": ["es2023"],
    "types": ["node"],
}


def modules():
    return node.modules_of(SDK, "typescript-sdk")


def tool(directory, *argv):
    """Runs npm or a program of the lock file, and fails with its output unless it succeeds."""
    path = f"{modules() / '.bin'}{os.pathsep}{node.path_with_node()}"
    done = subprocess.run(
        argv, cwd=directory, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def examples():
    """Each `ts` block of the docs by name, with the `text` block after it, which is its output."""
    return {
        f"{name}-{number}": found
        for name, page in _PAGES.items()
        for number, found in enumerate(
            re.findall(r"(?s)```ts\n(.*?)```\n(?:\n```text\n(.*?)```)?", page.read_text()), 1
        )
    }


def checkout(directory):
    """A copy of the package's source, with its tools installed."""
    shutil.copytree(SDK, directory, ignore=shutil.ignore_patterns("node_modules", "dist", "*.tgz"))
    (directory / "node_modules").symlink_to(modules())
    return directory


@dataclass
class Project:
    """A user's project. Its sources are the SDK's tests and the docs' examples."""

    path: Path

    @classmethod
    def create(cls, scratch):
        source, path = checkout(scratch / "source"), scratch / "project"
        tool(source, "npm", "pack")
        shutil.copytree(SDK / "test", path)
        for name, (code, _) in examples().items():
            (path / f"{name}.ts").write_text(code)
        types = json.loads((SDK / "package.json").read_text())["devDependencies"]["@types/node"]
        manifest = {"type": "module", "devDependencies": {"@types/node": types}}
        (path / "package.json").write_text(json.dumps(manifest))
        (path / "tsconfig.json").write_text(json.dumps({"compilerOptions": _COMPILER}))
        # From it npm takes the pins of what the archive needs, and drops the rest.
        shutil.copy(SDK / "package-lock.json", path)
        options = ["--prefer-offline", "--ignore-scripts", "--no-audit", "--no-fund"]
        tool(path, "npm", "install", *options, *source.glob("*.tgz"))
        tool(path, "tsc")
        return cls(path)

    def run(self, *arguments, server=None, cwd=None, stdin="", **variables):
        """Runs Node.js with none of the host's proxies, contexts or servers, and returns its output."""
        home = self.path.with_name("home")
        home.mkdir(exist_ok=True)
        env = {"PATH": node.path_with_node(), "HOME": home, "TMPDIR": home, "SPACE_CONFIG": os.devnull}
        env |= {"SPACE_API_URL": server.url, "SPACE_API_KEY": server.api_key} if server else {}
        try:
            done = subprocess.run(
                ["node", *arguments],
                cwd=cwd or self.path,
                env=env | variables,
                input=stdin.encode(),
                capture_output=True,
                timeout=_TIMEOUT_S,
            )
        except subprocess.TimeoutExpired as late:
            pytest.fail(f"it did not end:\n{(late.output or b'').decode(errors='replace')}", pytrace=False)
        printed = done.stdout.decode(errors="replace")
        # A warning of Node's own, as of too many listeners, would show in a user's program too.
        if done.returncode or re.search(rb"\b(?!Space)\w*Warning:", done.stderr):
            pytest.fail(printed + done.stderr.decode(errors="replace"), pytrace=False)
        return printed

    def run_tests(self, area, server=None, **variables):
        """Without `--test` it is one process, which also has to exit by itself."""
        report = self.run("--test-reporter=spec", f"{area}.test.js", server=server, **variables)
        assert re.search(r"pass [1-9]\d*\n. fail 0\n. cancelled 0\n. skipped 0\n", report), report
        print(report)

    def run_example(self, name, server, cwd, site):
        """Runs it with `site` in place of example.com, and compares its output with the page's."""
        script = self.path / f"{name}.js"
        script.write_text(script.read_text().replace("example.com", site))
        printed = self.run(script, server=server, cwd=cwd).replace(site, "example.com")
        expected, flags = examples()[name][1], doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert expected, f"{name} shows no output"
        assert doctest.OutputChecker().check_output(expected, printed, flags), (name, printed)
