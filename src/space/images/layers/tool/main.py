"""Reads a request from standard input. The answer is a JSON object, or a string that says why not."""

import gc
import json
import sys
from pathlib import Path
from typing import Any, BinaryIO

from space.model.dockerfile.selectors import Selector

from .archives import ArchivedLayer, image_in, verify
from .compression import decompressed
from .limits import BadArchive
from .reading import members
from .selection import select
from .spans import FileSpan, Scratch
from .stacking import Stack, add_all
from .tree import Tree
from .writing import write_root, write_selection


def main() -> None:
    gc.disable()  # A tree has no cycles, and searching a large one for them is slow.
    request = json.load(sys.stdin)
    answer: object
    try:
        with Path("/scratch/output").open("wb") as output:
            answer = _perform(request, Scratch("/scratch/decompressed", request["max_bytes"]), output)
    except BadArchive as error:
        answer = str(error)
    except MemoryError:
        answer = "the archive has too many entries, or too long names, to fit in the memory limit"
    json.dump(answer, sys.stdout, separators=(",", ":"))


def _perform(request: dict[str, Any], scratch: Scratch, output: BinaryIO) -> dict[str, Any]:
    inputs = [FileSpan.of_file(path) for path in request["inputs"]]
    config = None
    if request["operation"] == "select":
        source = Tree()
        add_all(source, members(inputs[0], scratch))
        result = select(source, Selector(**request["selector"]), scratch)
        return {
            "digest": write_selection(result.tree, output, request["max_bytes"]),
            "is_single_file": result.files_matched == result.matched == 1,
            "is_empty": not result.matched,
        }
    if request["operation"] == "flatten":
        tree = _stacked(
            [ArchivedLayer(span, None, None) for span in inputs], scratch, whiteouts=request["whiteouts"]
        )
    else:
        stack = Stack()
        stack.add(members(inputs[0], scratch), whiteouts=False)
        tree = stack.finish()
        if image := image_in(tree, request["architecture"]):
            tree, config = _stacked(image.layers, scratch, whiteouts=True), image.config
    disk_bytes, entries = write_root(tree, output, request["max_bytes"])
    return {"disk_bytes": disk_bytes, "entries": entries, "config": config}


def _stacked(layers: list[ArchivedLayer], scratch: Scratch, *, whiteouts: bool) -> Tree:
    stack = Stack()
    for number, layer in enumerate(layers, 1):
        try:
            content = layer.content
            if layer.digest:
                verify(content, layer.digest)
            if layer.diff_id:
                verify(content := decompressed(content, scratch), layer.diff_id)
            is_whole = bool(layer.digest or layer.diff_id)
            stack.add(members(content, scratch, is_whole=is_whole), whiteouts=whiteouts)
        except BadArchive as error:
            raise BadArchive(f"layer {number}: {error}") from None
    return stack.finish()
