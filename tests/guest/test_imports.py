import ast
import subprocess
import sys

from space.guest.fs import helper
from space.guest.protocol import FileOp
from space.images.system import AGENT_SOURCE


def test_the_agent_needs_only_the_standard_library():
    imported = set()
    for source in AGENT_SOURCE.rglob("*.py"):
        for node in ast.walk(ast.parse(source.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    foreign = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert {".".join(name.split(".")[:2]) for name in foreign} == {"space.guest"}


def test_every_file_call_has_a_handler_of_its_own():
    assert len({helper.load_handler(op) for op in FileOp}) == len(FileOp)


def test_the_agent_leaves_large_modules_to_its_helpers():
    script = "import sys, space.guest.agent; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "space.guest.fs.files" in loaded
    assert not loaded & {
        "tarfile",
        "space.guest.fs.packing",
        "space.guest.fs.watch",
        "space.guest.fs.volumes",
    }
