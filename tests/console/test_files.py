"""The file browser."""

import codecs
import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.harness.console import answer, choose, go, press, problem, row, sign_in, submit, visit
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser


@pytest.fixture
def sandbox(tenant):
    made = tenant.client.create()
    made.files.mkdir("/tmp/here")
    return made


def browse(page, tenant, sandbox):
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/files?dir=/tmp/here")
    expect(page.get_by_role("navigation", name="Path")).to_contain_text("here")


def shell(sandbox, line):
    return sandbox.run(line, cwd="/tmp/here").check().stdout


def upload(page, **contents):
    files = [{"name": name, "mimeType": "text/plain", "buffer": data} for name, data in contents.items()]
    page.locator("input[type=file]").set_input_files(files)


def question(page, title):
    expect(dialog := page.get_by_role("dialog", name=title, exact=True)).to_be_visible()
    return dialog


def downloaded(page, name, item="Download"):
    with page.expect_download() as download:
        choose(page, name, item)
    return download.value.path()


def select(page, *names):
    for name in names:
        page.get_by_label(f"Select {name}", exact=True).check()
    return page.get_by_role("group", name="Selected")


def test_files_go_in_and_out_under_any_name(page, tenant):
    sandbox = tenant.client.create()
    sandbox.run(r"""printf odd >"$(printf 'a\377\342\200\256b')" """).check()
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/files")
    with page.expect_download() as download:
        choose(page, r"a\xff\u202eb", "Download")
    assert download.value.path().read_bytes() == b"odd"
    file = {"name": "a b&c.txt", "mimeType": "text/plain", "buffer": b"sent"}
    page.locator("input[type=file]").set_input_files(file)
    expect(row(page, "a b&c.txt")).to_be_visible()
    assert sandbox.run(["cat", "a b&c.txt"]).stdout == "sent"

    choose(page, r"a\xff\u202eb", "Rename")
    page.keyboard.press("End")
    page.keyboard.type("c\n")
    expect(row(page, r"a\xff\u202ebc")).to_be_visible()


def test_an_upload_asks_before_it_replaces_a_file_that_the_listing_lacks(page, tenant, sandbox):
    browse(page, tenant, sandbox)
    shell(sandbox, "printf newer >notes")
    upload(page, notes=b"older", other=b"!")
    expect(question(page, "Replace notes?")).to_contain_text("has 5 B")
    answer(page, "Skip")
    assert shell(sandbox, "cat notes other") == "newer!"
    upload(page, notes=b"older")
    question(page, "Replace notes?")
    answer(page, "Replace")
    assert shell(sandbox, "cat notes") == "older"

    def appear(route):
        sandbox.files.write("/tmp/here/late", "appeared")
        route.continue_()

    page.route(re.compile(r"/files\?path="), appear, times=1)
    upload(page, late=b"uploaded")
    question(page, "Replace late?")
    answer(page, "Skip")
    assert shell(sandbox, "cat late") == "appeared"


@pytest.mark.exhaustive
def test_an_earlier_releases_agent_takes_uploads_and_renames_after_a_question(page, tenant, sandbox):
    def refuse(route):
        """As that agent does, which tests/upgrade shows."""
        if not re.search(r'replace(=|":)false', f"{route.request.url} {route.request.post_data}"):
            return route.continue_()
        error = {
            "message": "its agent cannot do this",
            "details": [{"key": "reason", "value": "agent_too_old"}],
        }
        return route.fulfill(status=412, json=error)

    page.route(re.compile(r"/files(\?|:rename)"), refuse)
    browse(page, tenant, sandbox)
    upload(page, one=b"1", two=b"2")
    press(question(page, "Go on with an older sandbox?"), "Cancel")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("2 files failed")
    answer(page, "Cancel")
    assert shell(sandbox, "ls") == ""

    upload(page, one=b"1", two=b"2", three=b"3")
    older = question(page, "Go on with an older sandbox?")
    shell(sandbox, "printf appeared >two")
    press(older, "Go on")
    question(page, "Replace two?")
    answer(page, "Skip")
    assert shell(sandbox, "cat one two three") == "1appeared3"

    choose(page, "one", "Rename")
    submit(page, "Rename", Name="two")
    press(older, "Go on")
    press(question(page, "Replace two?"), "Cancel")
    expect(question(page, "Rename one")).not_to_have_attribute("aria-busy", "true")
    answer(page, "Rename", Name="four")
    assert shell(sandbox, "cat four two") == "1appeared"


@pytest.mark.exhaustive
def test_a_cancelled_or_failed_upload_loses_nothing(page, tenant, sandbox):
    shell(sandbox, "printf kept >big; mkdir taken")
    browse(page, tenant, sandbox)
    upload(page, taken=b"file", small=b"!")
    dialog = question(page, "Upload to /tmp/here")
    expect(dialog.get_by_role("alert")).to_contain_text("1 file uploaded, 1 file failed")
    expect(dialog).to_contain_text("A directory has this name")
    shell(sandbox, "rmdir taken")
    answer(page, "Upload")
    assert shell(sandbox, "cat taken small") == "file!"

    # At this rate it would take four minutes.
    rates = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 16_384}
    devtools = page.context.new_cdp_session(page)
    devtools.send("Network.enable")
    devtools.send("Network.emulateNetworkConditions", rates)
    upload(page, big=bytes(4 << 20), after=b"never sent")
    press(question(page, "Replace big?"), "Replace")
    expect(dialog).to_contain_text(re.compile(r"\d KiB of 4 MiB"))
    expect(dialog.get_by_role("progressbar")).to_be_visible()
    eventually(lambda: ".space-" in shell(sandbox, "ls -A"), "the upload to reach the sandbox")
    answer(page, "Cancel")
    eventually(lambda: shell(sandbox, "ls -A") == "big\nsmall\ntaken\n", "the partial file to go")
    assert shell(sandbox, "cat big") == "kept"


def test_a_preview_and_a_download_do_not_trust_the_listed_size(page, tenant, sandbox):
    shell(sandbox, "touch grown huge; echo old >emptied; mkfifo pipe; ln -s /dev/zero endless")
    browse(page, tenant, sandbox)
    shell(sandbox, "printf written >grown; : >emptied; truncate -s 257M huge")
    assert downloaded(page, "grown").read_bytes() == b"written"
    assert downloaded(page, "emptied").read_bytes() == b""
    for name, shown in (("grown", "written"), ("emptied", "This file is empty"), ("huge", "257 MiB")):
        press(page, name)
        expect(question(page, name)).to_contain_text(shown)
        answer(page, "Close")
    for name, why in (
        ("huge", "up to 256 MiB"),
        ("pipe", "not a regular file"),
        ("endless", "not a regular file"),
    ):
        choose(page, name, "Download")
        expect(page.get_by_role("alert")).to_contain_text(why)
        press(page.get_by_role("alert"), "Dismiss")

    visit(page, f"sandboxes/{sandbox.id}/files?dir=/proc&q=version")
    version = shell(sandbox, "cat /proc/version")
    assert downloaded(page, "version").read_text() == version
    press(page, "version")
    expect(page.locator("dialog pre")).to_have_text(version)


@pytest.mark.exhaustive
def test_a_preview_is_the_same_however_the_file_was_saved(page, tenant, sandbox):
    text = "naïve;café\nsecond"
    saved = {
        "plain": text.encode(),
        "notepad": text.replace("\n", "\r\n").encode("utf-8-sig"),
        "powershell": codecs.BOM_UTF16_LE + text.replace("\n", "\r\n").encode("utf-16-le"),
        "big-endian": codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        "old-mac": text.replace("\n", "\r").encode(),
    }
    others = {"excel": text.encode("cp1252"), "long": ("€" * 100_000).encode()}
    for name, content in (saved | others).items():
        sandbox.files.write(f"/tmp/here/{name}", content)
    browse(page, tenant, sandbox)
    shown = page.locator("dialog pre")
    for name in saved:
        press(page, name)
        assert (name, shown.text_content(), page.get_by_label("Encoding").count()) == (name, text, 0)
        answer(page, "Close")
    assert downloaded(page, "powershell").read_bytes() == saved["powershell"]

    press(page, "long")
    expect(question(page, "long")).to_contain_text("The first 256 KiB of 293 KiB")
    assert set(shown.text_content()) == {"€"}
    answer(page, "Close")
    press(page, "excel")
    page.get_by_label("Encoding").select_option("windows-1252")
    expect(shown).to_have_text(text)


@pytest.mark.exhaustive
def test_a_rename_asks_before_it_replaces(page, tenant, sandbox):
    shell(sandbox, "printf draft >draft; mkdir folder")
    browse(page, tenant, sandbox)
    shell(sandbox, "printf final >final")
    choose(page, "draft", "Rename")
    for name, why in (("../out", "cannot contain /"), ("folder", "is taken")):
        submit(page, "Rename", Name=name)
        expect(problem(page, "Name")).to_contain_text(why)
    submit(page, "Rename", Name="final")
    press(question(page, "Replace final?"), "Cancel")
    expect(question(page, "Rename draft")).not_to_have_attribute("aria-busy", "true")
    assert shell(sandbox, "cat draft final") == "draftfinal"
    submit(page, "Rename")
    question(page, "Replace final?")
    answer(page, "Replace")
    expect(row(page, "draft")).to_have_count(0)
    assert shell(sandbox, "cat final") == "draft"


@pytest.mark.exhaustive
def test_several_are_moved_downloaded_and_deleted(page, tenant, sandbox):
    shell(sandbox, "for name in a b c d; do printf $name >$name; done")
    browse(page, tenant, sandbox)
    press(page, "New directory")
    answer(page, "Create", Name="into")
    shell(sandbox, "printf kept >into/b")
    expect(row(page, "into")).to_be_visible()
    press(select(page, "a", "b"), "Move")
    submit(page, "Next", To_the_directory="into")
    press(dialog := question(page, "Move 2 items to /tmp/here/into?"), "Move")
    expect(dialog.get_by_role("alert")).to_contain_text("1 failed, 1 done")
    page.keyboard.press("Escape")
    expect(page.get_by_text("1 selected")).to_be_visible()
    with tarfile.open(downloaded(page, "into", "Download as a tar")) as tar:
        assert [tar.extractfile(each).read() for each in tar if each.isfile()] == [b"a", b"kept"]

    names = []
    page.on("download", lambda download: names.append(download.suggested_filename))
    press(select(page, "c"), "Download")
    answer(page, "Download")
    eventually(lambda: page.title() and sorted(names) == ["b", "c"], "both downloads")

    shell(sandbox, "rm c; mkdir c; touch c/unseen")
    press(select(page, "into"), "Delete")
    submit(page, "Delete")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text("1 failed, 2 done")
    assert sorted(shell(sandbox, "find . -type f").split()) == ["./c/unseen", "./d"]


@pytest.mark.exhaustive
def test_the_directory_is_in_the_address(page, tenant, sandbox):
    odd = "a&b=#% c"
    shell(sandbox, f"""mkdir -p '{odd}'/"$(printf '\\377')"; touch '{odd}'/"$(printf '\\377')"/inner""")
    browse(page, tenant, sandbox)
    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.get_by_role("navigation", name="Path").get_by_role("link", name=odd)).to_be_focused()
    go(page, r"\xff")
    expect(row(page, "inner")).to_be_visible()
    page.reload()
    expect(row(page, "inner")).to_be_visible()
    page.go_back()
    expect(row(page, r"\xff")).to_be_visible()
    address = page.url
    go(page, "Overview")
    go(page, "Files")
    expect(page).to_have_url(address)

    visit(page, f"sandboxes/{sandbox.id}/files?dir=/tmp/here/missing")
    expect(page.get_by_text("No such file or directory")).to_be_visible()
    go(page, "here")
    expect(row(page, odd)).to_be_visible()

    visit(page, f"sandboxes/{sandbox.id}/files?dir=/tmp/here/")
    page.get_by_role("searchbox").fill("other")
    expect(page.get_by_text("No name matches")).to_be_visible()
