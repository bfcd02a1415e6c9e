"""A template's layers must show exactly the tree that the image's layers make when they are flattened."""

import asyncio
import io
import os
import queue
import random
import stat
import tarfile
import threading
from contextlib import ExitStack

import pytest

from space.images import layers
from space.images.layers.tool import layering
from space.images.layers.tool.archives import ArchivedLayer
from space.images.layers.tool.limits import MAX_TEMPLATE_LAYERS, BadArchive
from space.images.layers.tool.reading import members
from space.images.layers.tool.spans import FileSpan, Scratch
from space.images.layers.tool.stacking import Stack
from space.images.layers.tool.writing import write_layer
from space.images.templates import TemplateStore
from space.installation import Installation
from space.linux import files, libc, loop, mounts
from space.model.limits import MIB
from space.model.shape import Shape
from space.model.template import Manifest
from space.worker.storage import overlay
from space.worker.storage.local_store import LocalStore
from space.worker.storage.template_files import TemplateFiles
from tests.harness.oci import layer, member
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

SHAPE = Shape(1, 256, 64)
FORGED = {f"SCHILY.xattr.trusted.overlay.{name}": "y" for name in ("opaque", "redirect", "metacopy")}


class Tool:
    """The archive tool's steps on tars in memory, without the cost of a jail."""

    def __init__(self, held):
        self._held = held
        self.scratch = Scratch(f"/proc/self/fd/{self.span(b'').fd}", 8 * MIB)
        held.callback(os.close, self.scratch._fd)

    def span(self, data):
        self._held.callback(os.close, fd := os.memfd_create("tar"))
        return FileSpan(fd, 0, os.write(fd, data))

    def flatten(self, tars):
        stack = Stack()
        for tar in tars:
            stack.add(members(self.span(tar), self.scratch), whiteouts=True)
        return written(stack.finish().listing())

    def stack(self, base, tars):
        added = [ArchivedLayer(self.span(tar), None, None) for tar in tars]
        return self._made(base, lambda spans: layering.plan_image(spans, added, self.scratch))

    def export(self, base, tar):
        root = layering.restored([self.span(tar)], self.scratch).finish().listing()
        return self._made(base, lambda spans: layering.plan_root(spans, root, self.scratch))

    def _made(self, base, make_plan):
        spans = [self.span(tar) for tar in base]
        plan = layering.within_limits(make_plan(spans), spans, 8 * MIB)
        return [*base[: plan.kept], *map(written, plan.layers)]


@pytest.fixture
def tool():
    with ExitStack() as held:
        yield Tool(held)


def written(listing):
    write_layer(listing, output := io.BytesIO())
    return output.getvalue()


def names(tar):
    with tarfile.open(fileobj=io.BytesIO(tar)) as opened:
        return ["-" * each.ischr() + each.name.removeprefix("./") for each in opened if each.name != "."]


def random_member(rng, top):
    def path():
        return "/".join(rng.choices("abc", k=rng.choice((1, 1, 2, 2, 3))))

    attributes = rng.choice(({}, {}, {"SCHILY.xattr.user.overlay.opaque": rng.choice("xy")}, FORGED))
    fields = {"uid": rng.choice((0, 7)), "mtime": rng.choice((1, 2)), "pax_headers": attributes}
    name, mode = f"{top}/{path()}", rng.choice((0o755, 0o2700))
    above, _, last = name.rpartition("/")
    choices = [
        *[member(name, rng.choice(("", "1", "2")), mode=mode, **fields)] * 4,
        *[member(f"{name}/", mode=mode, **fields)] * 3,
        *[member(f"{name} => {top}/{path()}")] * 3,
        *[member(f"{above}/.wh.{last}")] * 2,
        member(f"{name}/.wh..wh..opq"),
        member(f"{name} -> /{top}/{path()}", **fields),
        member(name, type=tarfile.FIFOTYPE, **fields),
        member(f"{above}/device", type=rng.choice((tarfile.CHRTYPE, tarfile.REGTYPE))),
    ]
    return rng.choice(choices)


def random_image(seed, cases, depth):
    """Each case has a directory of its own, and is built from the members that flattening accepts."""
    rng, image = random.Random(seed), [[] for _ in range(depth)]
    for case in range(cases):
        own = []
        for number in range(depth):
            own.append([])
            for _ in range(rng.randrange(7)):
                own[-1].append(random_member(rng, f"case{case}"))
                if not is_accepted(own):
                    own[-1].pop()
            image[number] += own[-1]
    return [layer(*each) for each in image]


def is_accepted(image):
    with ExitStack() as held:
        try:
            return Tool(held).flatten([layer(*each) for each in image])
        except BadArchive:
            return False


def described(top):
    """All that a program can tell of a tree, but for the link counts of directories."""
    found, linked = {}, {}
    for directory, inner, others in os.walk(top):
        for path in (f"{directory}/{name}" for name in inner + others if name != "lost+found"):
            status, name = os.lstat(path), os.path.relpath(path, top)
            facts = [status.st_mode, status.st_uid, status.st_gid, status.st_mtime]
            keys = os.listxattr(path, follow_symlinks=False)
            facts.append({key: os.getxattr(path, key) for key in keys if not key.startswith("security.")})
            if not stat.S_ISDIR(status.st_mode):
                (group := linked.setdefault((status.st_dev, status.st_ino), set())).add(name)
                facts += [status.st_nlink, group]
            if stat.S_ISREG(status.st_mode):
                with open(path, "rb") as file:  # noqa: PTH123
                    facts.append(file.read())
            elif stat.S_ISLNK(status.st_mode):
                facts.append(os.readlink(path))  # noqa: PTH115
            found[name] = facts
    return found


class Host:
    def __init__(self, directory, store):
        self.directory, self.store = directory, store
        self.templates = TemplateStore(directory / "templates")
        self.files = TemplateFiles(self.templates, store)

    def write(self, tar):
        (path := self.directory / f"{hash(tar)}.tar").write_bytes(tar)
        path.chmod(0o644)
        return path

    def add(self, tars):
        paths = list(map(self.write, tars))
        lowest, *upper = map(files.digest_file, paths)
        return self.templates.add(Manifest(2, "x86_64", lowest, 1, layers=upper), *paths)

    async def seen_through_overlay(self, template):
        async with self.store.scratch() as scratch, self.files.leased_layers(template) as (trees, _):
            await self.files.clone_overlay_disk(SHAPE, image := scratch / "image")
            async with overlay.mounted(trees, image, SHAPE, at := scratch / "mounts", None) as namespace:
                assert await namespace.call(lambda: list((at / "layers").iterdir())) == []
                return await namespace.call(lambda: described(at / "root"))

    async def seen_on_disk(self, template, shape=SHAPE, look=described):
        def read():
            libc.mount("mounts", scratch / "at", "tmpfs", 0)
            (root := scratch / "at/root").mkdir()
            with loop.attached(scratch / "image", 0, 0, device := scratch / "at/device"):
                libc.mount(str(device), root, "ext4", 0)
            return look(root)

        async with self.store.scratch() as scratch, mounts.private() as namespace:
            await self.files.clone_disk(template, shape, scratch / "image")
            (scratch / "at").mkdir()
            return await namespace.call(read)


@pytest.fixture
def host(tmp_path, requires_root):
    store = LocalStore(Installation(tmp_path))
    store.open()
    try:
        yield Host(tmp_path, store)
    finally:
        store.close()


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(1, 12))])
def test_an_overlay_and_a_disk_show_what_flattening_gives(host, tool, seed):
    image = random_image(seed, cases=60, depth=5)
    made = layers.stack([], list(map(host.write, image)), host.directory / "made", 8 * MIB)
    tars = [tar.read_bytes() for tar in made.tars]
    assert len(tars) == len(image)
    assert any(name.startswith("-") for name in names(tars[-1]))
    # An export goes from the highest tree back to a lower one.
    for stack, flat in ((tars, tool.flatten(image)), (None, tool.flatten(image[:2]))):
        template = host.add(stack or tool.export(tars, flat))
        [tree] = asyncio.run(host.files.unpack(host.add([flat])))
        assert asyncio.run(host.seen_through_overlay(template)) == described(tree)
        assert asyncio.run(host.seen_on_disk(template)) == described(tree)
    assert len(list(host.store.disks_dir.glob("*-layered"))) == len(image) + 1


def test_the_layers_do_not_depend_on_how_many_were_known(tool):
    image = random_image(100, cases=15, depth=4)
    whole = tool.stack([], image)
    assert whole[0] == tool.flatten(image[:1])
    for known in range(1, len(image) + 1):
        assert tool.stack(whole[:known], image[known:]) == whole


BASE = layer(("d/e/kept", "1"), ("d/e/file", "1"), ("linked", "1"), "d/twin => linked", "lib -> d/e")
CHANGES = {
    "a file comes with its parents": (["lib/new"], ["d", "d/e", "d/e/new"]),
    "an equal file is left out": ([("d/e/file", "1")], []),
    "only the content differs": ([("d/e/file", "2")], ["d", "d/e", "d/e/file"]),
    **{
        f"only {field} differs": ([member("d/e/file", "1", **{field: value})], ["d", "d/e", "d/e/file"])
        for field, value in {
            **dict.fromkeys(("mode", "uid", "gid", "mtime"), 1),
            "pax_headers": {"SCHILY.xattr.user.a": "b"},
        }.items()
    },
    "only a symlink's target differs": (["lib -> d"], ["lib"]),
    "a removed tree is one whiteout": (["d/.wh.e"], ["d", "-d/e"]),
    "an opaque directory is a whiteout for each name": (
        ["d/e/.wh..wh..opq"],
        ["d", "d/e", "-d/e/file", "-d/e/kept"],
    ),
    "a new link brings the others": (["third => linked"], ["d", "d/twin", "linked", "third"]),
    "a device hides only what it replaces": ([member("new", type=tarfile.CHRTYPE)], []),
}


@pytest.mark.parametrize(("added", "expected"), CHANGES.values(), ids=CHANGES)
def test_a_layer_holds_only_the_changes(tool, added, expected):
    assert names(tool.stack([], [BASE, layer(*added)])[1]) == expected


def test_the_highest_layer_takes_all_beyond_the_limit(host, tool):
    # The same two layers come again and again, which an overlay does not accept.
    image = [layer(".wh.a") if number % 2 else layer("a") for number in range(MAX_TEMPLATE_LAYERS)]
    image += [layer("b", "c"), layer(".wh.b")]
    tars = tool.stack([], image)
    assert (len(tars), names(tars[-1])) == (MAX_TEMPLATE_LAYERS, ["-a", "c"])
    assert tool.stack(tool.stack([], image[:MAX_TEMPLATE_LAYERS]), image[MAX_TEMPLATE_LAYERS:]) == tars
    saved = tool.export(tars, layer("c", "d"))
    assert (saved[:-1], names(saved[-1])) == (tars[:-1], ["-a", "c", "d"])
    assert list(asyncio.run(host.seen_through_overlay(host.add(tars[:-1])))) == ["a"]
    assert list(asyncio.run(host.seen_through_overlay(host.add(tars)))) == ["c"]


def test_layers_that_are_mostly_hidden_are_merged(tool, monkeypatch):
    image = [layer(("large", "x" * 50_000), "small"), layer(".wh.large")]
    assert len(tool.stack([], image)) == 2
    monkeypatch.setattr(layering, "MAX_HIDDEN_BYTES", 40_000)
    assert tool.stack([], image) == [tool.flatten(image)]


def test_a_tar_from_elsewhere_gives_no_order_to_overlayfs(host):
    """A registered template's tars did not pass through the archive tool."""
    template = host.add([layer("d/", "d/lower"), layer(member("d/", pax_headers=FORGED))])
    assert set(asyncio.run(host.seen_through_overlay(template))) == {"d", "d/lower"}


def test_every_user_can_enter_the_top_of_a_disk(host, tool):
    """A tar of a directory from `mktemp -d` says otherwise, which container runtimes ignore too."""
    image = [layer(member("./", mode=0o700, uid=7, gid=7), name) for name in ("lower", "upper")]
    for depth in (1, 2):
        top = asyncio.run(host.seen_on_disk(host.add(tool.stack([], image[:depth])), look=os.stat))
        assert (stat.S_IMODE(top.st_mode), top.st_uid, top.st_gid) == (0o755, 0, 0)


def test_an_abandoned_unpacking_does_not_disturb_the_next(host, monkeypatch):
    """Its thread goes on after a canceled boot. What a crash leaves must be where the next worker clears."""
    template, unpack = host.add([layer("a", "b")]), host.templates.unpack
    arrivals, roots = queue.SimpleQueue(), host.store.roots_dir

    def unpack_when_told(*arguments):
        unpack(*arguments)
        arrivals.put(told := threading.Event())
        told.wait(WAIT_TIMEOUT_S)

    async def race():
        async with asyncio.TaskGroup() as tasks:
            abandoned = tasks.create_task(host.files.unpack(template))
            first = await asyncio.to_thread(arrivals.get, timeout=WAIT_TIMEOUT_S)
            abandoned.cancel()
            retried = tasks.create_task(host.files.unpack(template))
            second = await asyncio.to_thread(arrivals.get, timeout=WAIT_TIMEOUT_S)
            unfinished = list(roots.iterdir())
            first.set()
            await asyncio.to_thread(eventually, lambda: list(roots.glob("[!.]*")), "the first's tree")
            second.set()
        assert unfinished == []
        return retried.result()

    monkeypatch.setattr(host.templates, "unpack", unpack_when_told)
    [tree] = asyncio.run(race())
    assert sorted(described(tree)) == ["a", "b"]
    assert list(host.store.scratch_dir.iterdir()) == []


def test_a_disk_need_not_fit_the_files_that_a_layer_removes(host, tool, caplog):
    large = [layer(("a", b"x" * 3 * MIB), ("b", b"x" * 4 * MIB), "small"), layer(".wh.a", ".wh.b")]
    template = host.add(tool.stack([], large))
    assert list(asyncio.run(host.seen_on_disk(template, Shape(1, 256, 8)))) == ["small"]
    assert "shares nothing" in caplog.text


def test_a_layer_and_what_is_made_of_it_go_with_the_last_template_that_has_it(host, tool):
    stacks = [tool.stack([], [BASE, layer(name)]) for name in ("one", "two")]
    digests = list(map(host.add, stacks))
    for digest in digests:
        asyncio.run(host.seen_on_disk(digest))
        asyncio.run(host.files.unpack(digest))
    first, second = map(host.templates.tars, digests)
    assert first[0].samefile(second[0])
    for digest, left in zip(digests, (2, 0), strict=True):
        stack = host.templates.manifest(digest).stack
        host.templates.remove(digest)
        asyncio.run(host.files.remove_for(stack))
        assert [len(list(each.glob("[!.]*"))) for each in (host.store.roots_dir, host.store.disks_dir)] == [
            left
        ] * 2
        assert bool(host.templates.find_layer(stack[0])) == bool(left)
