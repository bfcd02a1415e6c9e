"""Plans a template's layers: those that it keeps of its base, and new ones above them."""

from collections.abc import Iterable
from dataclasses import dataclass

from .archives import ArchivedLayer, verify
from .compression import decompressed
from .differences import difference
from .limits import MAX_HIDDEN_BYTES, MAX_TEMPLATE_LAYERS, BadArchive
from .reading import members
from .spans import FileSpan, Scratch
from .stacking import Stack
from .tree import Listing
from .writing import measure


@dataclass(frozen=True)
class Plan:
    kept: int
    """How many of the base's layers, from the lowest."""
    layers: list[Listing]
    root: Listing


def restored(stored: Iterable[FileSpan], scratch: Scratch) -> Stack:
    """Reads the headers of a template's layers. A whiteout hides a name as any device does."""
    stack = Stack()
    for layer in stored:
        stack.add(members(layer, scratch), whiteouts=False)
    return stack


def plan_image(base: list[FileSpan], added: list[ArchivedLayer], scratch: Scratch) -> Plan:
    """Each of the image's layers becomes one layer, but the highest takes all that exceed the limit."""
    kept = min(len(base), MAX_TEMPLATE_LAYERS - bool(added))
    stack = restored(base[:kept], scratch)
    root = stack.finish().listing()
    below, layers = root if kept else {}, []
    for stored in base[kept:]:
        stack.add(members(stored, scratch), whiteouts=False)
    stack.finish()
    for number, layer in enumerate(added, len(base) + 1):
        try:
            _add(stack, layer, scratch)
            tree = stack.finish()
            if number < MAX_TEMPLATE_LAYERS or number == len(base) + len(added):
                root = tree.listing()
                layers.append(difference(below, root))
                below = root
        except BadArchive as error:
            raise BadArchive(f"layer {number}: {error}") from None
    return Plan(kept, layers if kept or layers else [root], root)


def plan_root(base: list[FileSpan], root: Listing, scratch: Scratch) -> Plan:
    """One new layer makes a whole root filesystem out of the base."""
    kept = base[: MAX_TEMPLATE_LAYERS - 1]
    below = restored(kept, scratch).finish().listing() if kept else {}
    return Plan(len(kept), [difference(below, root)], root)


def within_limits(plan: Plan, base: list[FileSpan], max_bytes: int) -> Plan:
    """Merges all layers into one if they are mostly hidden, since quotas count only what is not."""
    root_bytes, new_bytes = measure(plan.root, max_bytes), sum(map(measure, plan.layers))
    hidden_bytes = sum(layer.size for layer in base[: plan.kept]) + new_bytes - root_bytes
    if new_bytes > max_bytes or hidden_bytes > max(root_bytes, MAX_HIDDEN_BYTES):
        return Plan(0, [plan.root], plan.root)
    return plan


def _add(stack: Stack, layer: ArchivedLayer, scratch: Scratch) -> None:
    content = layer.content
    if layer.digest:
        verify(content, layer.digest)
    if layer.diff_id:
        verify(content := decompressed(content, scratch), layer.diff_id)
    stack.add(members(content, scratch, is_whole=bool(layer.digest or layer.diff_id)), whiteouts=True)
