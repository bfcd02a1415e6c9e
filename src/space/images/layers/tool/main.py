"""Reads a request from standard input. The answer is a JSON object, or a string that says why not."""

import gc
import json
import sys
from pathlib import Path
from typing import Any, BinaryIO

from space.model.dockerfile.selectors import Selector

from .archives import ArchivedLayer, image_in
from .erofs import write_image
from .layering import plan_image, plan_root, restored, within_limits
from .limits import BadArchive
from .reading import members
from .selection import select
from .spans import FileSpan, Scratch
from .stacking import add_all
from .tree import Tree
from .writing import disk_bytes, write_layer, write_selection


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
    if request["operation"] == "select":
        source = Tree()
        for layer in inputs:
            add_all(source, members(layer, scratch))
        source.drop_devices()
        result = select(source, Selector(**request["selector"]), scratch)
        return {
            "digest": write_selection(result.tree, output, request["max_bytes"]),
            "is_single_file": result.files_matched == result.matched == 1,
            "is_empty": not result.matched,
        }
    if request["operation"] == "image":
        system, template = Tree(), restored(inputs[1:], scratch).finish()
        add_all(system, members(inputs[0], scratch))
        system.top[b"template"] = template.root
        write_image(system.root, output, request["max_bytes"])
        return {"has_docker": bool(template.find(request["docker_marker"].encode()))}
    base, added, config = inputs[: request["base"]], inputs[request["base"] :], None
    if request["operation"] == "stack":
        plan = plan_image(base, [ArchivedLayer(span, None, None) for span in added], scratch)
    else:
        tree = restored(added, scratch).finish()
        if request["operation"] == "import" and (image := image_in(tree, request["architecture"])):
            plan, config = plan_image(base, image.layers, scratch), image.config
        else:
            plan = plan_root(base, tree.listing(), scratch)
    plan, ends = within_limits(plan, base, request["max_bytes"]), []
    for listing in plan.layers:
        write_layer(listing, output)
        ends.append(output.tell())
    return {
        "disk_bytes": disk_bytes(plan.root),
        "entries": len(plan.root) - 1,
        "config": config,
        "kept": plan.kept,
        "ends": ends,
    }
