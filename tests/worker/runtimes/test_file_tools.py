"""Edits, searches and reads by line, in a real guest. tests/guest has their rules."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from space import Conflict, Forbidden, InvalidRequest, NotFound


def edit_with_key(server, sandbox, key, **body):
    url = f"/v1/sandboxes/{sandbox.id}/files:edit"
    return server.http.post(url, json=body, headers={"Idempotency-Key": key}).raise_for_status().json()


def test_an_edit_keeps_the_files_owner_mode_and_format(sandbox):
    files = sandbox.files
    files.write("/edited/real", "\ufeffone\r\ntwo\r\n".encode("utf-16-le"), mode=0o646)
    sandbox.run("cd /edited; chown 7:8 real; ln -s real link").check()
    edited = files.as_user("user").edit("/edited/link", "one\ntwo", "é\n2")
    assert (edited.path, edited.replacements) == ("/edited/real", 1)
    assert files.read("/edited/real") == "\ufeffé\r\n2\r\n".encode("utf-16-le")
    assert files.read_lines("/edited/link", 2).lines == ["2"]
    _, real = files.list("/edited")
    assert (real.uid, real.gid, real.mode) == (7, 8, 0o646)


def test_edits_at_once_lose_nothing(sandbox):
    sandbox.files.write("/tmp/shared", "end")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: sandbox.files.edit("/tmp/shared", "end", f"{number} end"), range(12)))
    assert sorted(map(int, sandbox.files.read_text("/tmp/shared").split()[:-1])) == list(range(12))


def test_a_repeated_edit_is_applied_once_also_in_a_fork_and_after_a_restart(server, create):
    sandbox, body = create(), {"path": "/once", "old_text": "end", "new_text": "+end"}
    sandbox.files.write("/once", "end")
    first = edit_with_key(server, sandbox, "first", **body)
    [fork] = sandbox.fork()
    sandbox.stop()
    sandbox.start_from_disk()
    for each in (sandbox, fork):
        assert edit_with_key(server, each, "first", **body) == first == {"path": "/once", "replacements": 1}
        assert each.files.read("/once") == b"+end"
        edit_with_key(server, each, "second", **body)
        assert each.files.read("/once") == b"++end"


def test_edits_and_a_stuck_search_go_on_through_a_fork(create):
    sandbox = create()
    sandbox.files.write("/counted", "end")
    sandbox.files.write("/stuck", "a" * 99)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(sandbox.files.grep, "(a+)+b", "/stuck", timeout=2)
        forking, edits = pool.submit(sandbox.fork), 0
        while not forking.done():
            edits += sandbox.files.edit("/counted", "end", "+end").replacements
    assert stuck.result().truncated_by == "timeout"
    assert sandbox.files.read_text("/counted") == "+" * edits + "end"
    [fork] = forking.result()
    fork.files.edit("/counted", "end", "-end")
    assert fork.files.read_text("/counted").lstrip("+") == "-end"
    assert fork.files.glob(".space-*", "/").paths == []


def test_a_search_passes_over_what_would_hang_it_and_names_what_it_cannot_read(sandbox):
    files = sandbox.files.as_user("user")
    sandbox.files.write("/searched/\udcff\n", "before\nword\n")
    sandbox.run(
        "cd /searched; mkfifo pipe; ln -s loop loop; ln -s . self; ln -s /dev/zero zero; mkdir -m 700 closed;"
        "truncate -s 1G binary"
    ).check()
    found = files.grep("wor.", "/searched", context=1, timeout=90)
    assert [(line.line_number, line.text, line.is_match) for line in found.lines] == [
        (1, "before", False),
        (2, "word", True),
    ]
    assert (found.matches[0].path, found.binary_files, found.truncated) == ("/searched/\udcff\n", 1, False)
    assert found.notes == ["Skipped /searched/closed: Permission denied."]
    assert files.glob("/searched/**/[pz\udcff]*", timeout=90).paths == [
        f"/searched/{name}" for name in ("pipe", "zero", "\udcff\n")
    ]
    assert files.grep("^MemTotal", "/proc/meminfo", timeout=90).matches[0].line_number == 1
    assert files.glob("/**/meminfo", exclude=["/usr", "/var", "/etc"], timeout=90).paths == []


def test_a_pattern_that_would_fill_the_memory_costs_only_its_file(sandbox):
    sandbox.files.write("/hungry/a", "ab" * 2**21)
    sandbox.files.write("/hungry/b", "c")
    found = sandbox.files.grep("^(a|b|(x))*c", "/hungry", timeout=90)
    assert [line.path for line in found.lines] == ["/hungry/b"]
    assert found.notes == ["Skipped /hungry/a: searching it takes too much memory."]


def test_each_refusal_of_a_file_tool_names_its_cause(sandbox):
    files = sandbox.files
    files.write("/refused/text", "a\na\n", mode=0o600)
    files.write("/refused/binary", b"\0a")
    sandbox.run("cd /refused; mkfifo pipe; ln -s loop loop").check()
    for call in (
        lambda files, path: files.edit(path, "a", "b"),
        lambda files, path: files.read_lines(path),
        lambda files, path: files.grep("a", path),
    ):
        for kind, words, path in (
            (NotFound, "absent: No such file", "/refused/absent"),
            (InvalidRequest, "not a regular file", "/refused/pipe"),
            (InvalidRequest, "not a regular file", "/dev/zero"),
            (InvalidRequest, "Too many levels", "/refused/loop"),
            (InvalidRequest, "binary", "/refused/binary"),
            (Forbidden, "Permission denied", "/refused/text"),
        ):
            with pytest.raises(kind, match=words):
                call(files.as_user("user" if kind is Forbidden else None), path)
    for kind, detail, attempt in (
        (Conflict, "no_match", lambda: files.edit("/refused/text", "b", "")),
        (Conflict, "multiple_matches", lambda: files.edit("/refused/text", "a", "")),
        (InvalidRequest, "EISDIR", lambda: files.edit("/refused", "a", "")),
        (NotFound, "ENOENT", lambda: files.glob("*", "/refused/absent")),
        (InvalidRequest, "ENOTDIR", lambda: files.glob("*", "/refused/text")),
        (InvalidRequest, "pattern", lambda: files.glob("[", "/refused")),
        (InvalidRequest, "pattern", lambda: files.grep("(", "/refused")),
        (InvalidRequest, "encoding", lambda: files.read_lines("/refused/text", encoding="klingon")),
    ):
        with pytest.raises(kind) as caught:
            attempt()
        assert detail in caught.value.details.values()
    assert files.read("/refused/text") == b"a\na\n"
