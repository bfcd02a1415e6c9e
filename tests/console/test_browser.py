"""The console in Chromium. The browser and the server are both in the lab, which has no route out."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import Error, expect

from space import credential, policy
from tests.harness.browser import chromium, install_chromium, watched_page
from tests.harness.guest import curl
from tests.harness.lab import RESOLVER, running_lab
from tests.harness.server import installed
from tests.harness.tenants import tenant_of
from tests.harness.waiting import eventually

pytestmark = pytest.mark.browser

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def server(tmp_path_factory, data_dirs):
    with installed(data_dirs(), runtimes="gvisor", egress_resolvers=RESOLVER) as server:
        server.cli("setup")
        install_chromium()
        with running_lab(tmp_path_factory.mktemp("lab")) as lab, lab.host.entered():
            server.configure(egress_ca_file=lab.authority)
            server.up()
            yield server
            assert "Traceback" not in server.logs()


@pytest.fixture(scope="module")
def browser(server):
    with chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


@pytest.fixture
def tenant(server):
    with tenant_of(server) as made:
        yield made


def sign_in(page, http, then=""):
    page.goto(http.post("/v1/sign-in-links").json()["url"])
    expect(page.get_by_role("heading", name="Sandboxes", exact=True)).to_be_visible()
    if then:
        page.goto(f"{page.url}#/{then}")


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def go(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def answer(page, verb, **fields):
    dialog = page.get_by_role("dialog")
    for label, value in fields.items():
        dialog.get_by_label(label.replace("_", " ")).fill(value)
    press(dialog, verb)
    expect(dialog).to_have_count(0)


def choose(page, about, item):
    press(page, f"Actions for {about}")
    page.get_by_role("menuitem", name=item).click()


def run(page, line, expected):
    expect(page.get_by_role("status").filter(has_text="Connected")).to_be_visible()
    page.locator(".xterm").click()
    page.keyboard.type(f"{line}\n")
    expect(page.locator(".xterm-rows")).to_contain_text(expected)


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def state(page):
    return page.locator(".page-head .badge")


def sql(server, *statement):
    """Playwright has this thread's event loop."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(server.sql, *statement).result()


def test_a_link_signs_in_once(server, browser, page):
    page.goto(server.url)
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    page.goto(link := server.cli("console").stdout.strip())
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    assert "code" not in page.url
    assert page.context.cookies() == []
    with watched_page(browser) as other:
        other.goto(link)
        expect(other.get_by_role("alert")).to_contain_text("link has been used")

    page.reload()
    token = page.evaluate("localStorage['space.token']")
    press(page, "Sign out")
    expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    with server.http_with(token) as http:
        assert http.get("/v1/whoami").status_code == 401


def test_anothers_link_replaces_a_sign_in_only_by_consent(server, page, tenant):
    sign_in(page, server.http)
    for verb, is_switched in (("Cancel", False), ("Switch", True)):
        held = page.evaluate("localStorage['space.token']")
        page.goto(tenant.http.post("/v1/sign-in-links").json()["url"])
        expect(page.get_by_role("dialog")).to_contain_text(tenant.name)
        answer(page, verb)
        expect(page.get_by_role("heading", name="Sandboxes", exact=True)).to_be_visible()
        assert (tenant.name in page.inner_text("body")) == is_switched
        with server.http_with(held) as http:
            assert http.get("/v1/whoami").is_success != is_switched


def test_a_sandbox_from_its_creation_to_its_deletion(page, tenant):
    sign_in(page, tenant.http)
    page.keyboard.press("n")
    answer(page, "Create", Name=MARKUP)
    expect(page.get_by_role("heading", level=1)).to_have_text(MARKUP)
    expect(state(page)).to_have_text("Running")
    expect(page.get_by_role("img", name="Memory over time")).to_be_visible()
    [sandbox] = [tenant.client.connect(info.id) for info in tenant.client.list()]

    go(page, "Terminal")
    press(page, "Open terminal")
    run(
        page,
        rf"kept=$((6*7)); printf '\e[38;2;1;2;3m%s\e[0m\n' is-$kept; echo '{MARKUP}' >'{MARKUP}'",
        "is-42",
    )
    expect(page.locator(".xterm-rows").get_by_text("is-42")).to_have_css("color", "rgb(1, 2, 3)")
    expect(page.locator(".xterm-rows")).to_have_css("font-size", "13px")
    run(page, r"printf '\e[2147483647L x\e[2147483647b'; echo lives-$kept", "lives-42")
    run(page, "curl -s https://allowed.test/; echo ended-$?", "ended-6")

    go(page, "Egress")
    expect(row(page, "allowed.test").first).to_contain_text("Denied")
    press(row(page, "allowed.test").first, "Allow this host")
    answer(page, "Allow")
    go(page, "Terminal")
    run(page, "curl -so /dev/null -w 'got-%{http_code}\\n' https://allowed.test/", "got-200")

    press(page, "Suspend")
    expect(state(page)).to_have_text("Suspended")
    expect(page.get_by_role("status").filter(has_text="Waiting")).to_be_visible()
    press(page, "Wake")
    expect(state(page)).to_have_text("Running")
    run(page, "echo still-$kept", "still-42")

    go(page, "Files")
    press(page, MARKUP)
    expect(page.get_by_role("dialog").locator("pre")).to_have_text(MARKUP)
    assert page.locator("main img, dialog img").count() == 0
    answer(page, "Close")
    go(page, "Processes")
    expect(row(page, "bash")).to_be_visible()
    go(page, "Operations")
    expect(page.locator("tbody b")).to_have_text(["Wake", "Suspend", "Update", "Create"])

    go(page, "Sandboxes")
    eventually(lambda: not sandbox.processes(), "the shell to end with its page")
    choose(page, MARKUP, "Delete")
    answer(page, "Delete")
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()


def test_markup_in_a_denied_url_is_text(page, tenant):
    sign_in(page, tenant.http, "secrets")
    press(page, "New secret")
    answer(page, "Store", Name="token", Value="a-secret-value", Hosts="other.test")
    choose(page, "token", "Change the hosts")
    answer(page, "Save", Hosts="other.test:443,8443, allowed.test")
    expect(row(page, "token")).to_contain_text("other.test:443,8443 allowed.test")
    expect(row(page, "token")).to_be_visible()
    sandbox = tenant.client.create(network_policy=policy(credentials=[credential("token", "allowed.test")]))
    assert "*" * len("a-secret-value") in curl(sandbox, "https://allowed.test/echo")
    choose(page, "token", "Revoke")
    answer(page, "Revoke")

    url = "allowed.test/<img/src=x/onerror=alert(1)>"
    assert "has been revoked" in curl(sandbox, f"https://{url}?private")
    page.goto(page.url.replace("secrets", f"sandboxes/{sandbox.id}/egress"))
    expect(row(page, "Denied").locator("code")).to_have_text(f"GET {url}")
    assert page.locator("main img").count() == 0

    # Even a mistake in a page could not make markup of it, and the tests would hear of that.
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("(text) => (document.body.innerHTML = text)", MARKUP)
    eventually(lambda: page.title() and "violation" in str(page.problems), "the violation to be reported")
    page.problems.clear()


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


def test_looking_at_a_sandbox_neither_keeps_it_awake_nor_wakes_it(page, tenant):
    sign_in(page, tenant.http)
    sandbox = tenant.client.create(name="dozy", idle_timeout="5s")
    go(page, "dozy")
    go(page, "Processes")
    expect(state(page)).to_have_text("Suspended")
    for tab in ("Overview", "Terminal", "Files"):
        go(page, tab)
        expect(page.get_by_role("heading", name="The sandbox is suspended")).to_be_visible()
    go(page, "Operations")
    expect(page.locator("tbody b")).to_have_text(["Suspend", "Create"])
    assert sandbox.info().state == "suspended"


def test_the_tree_shows_forks_and_checkpoints(page, tenant):
    sandbox = tenant.client.create(name="draft")
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/tree")
    press(page, "Rename")
    answer(page, "Rename", Name="first")
    expect(page.get_by_role("heading", level=1)).to_have_text("first")
    press(page, "Checkpoint")
    answer(page, "Checkpoint", Name="kept")
    press(page, "Fork")
    answer(page, "Fork")
    choose(page, "kept", "New sandbox from it")
    expect(page.get_by_role("heading", level=1)).not_to_have_text("first")
    go(page, "Forks and checkpoints")
    nodes = page.locator(".tree li")
    expect(nodes).to_contain_text(["first", "kept", "This one", "sbx-"])
    assert [node.get_attribute("aria-level") for node in nodes.all()] == ["1", "2", "3", "2"]
    go(page, "Activity")
    expect(page.get_by_role("img", name="Create latency").locator(".dot")).to_have_count(3)


def test_a_build_shows_its_log_and_a_pool_fills(server, page):
    sign_in(page, server.http, "templates")
    press(page, "New build")
    answer(page, "Build", Name="app", Dockerfile=f"FROM base\nRUN echo '{MARKUP}' $((6*7)); exit 3")
    expect(page.get_by_role("log")).to_contain_text(f"{MARKUP} 42")
    expect(state(page)).to_have_text("Failed")

    go(page, "Pools and nodes")
    expect(row(page, "local")).to_contain_text("Ready")
    press(page, "New pool")
    answer(page, "Create", Sandboxes_to_keep_ready="1")
    expect(row(page, "1 of 1")).to_be_visible()


def test_a_reader_is_offered_only_reading_until_the_key_is_revoked(server, page, tenant):
    tenant.client.create(name="watched")
    with server.http_with((key := tenant.key("read-only"))["key"]) as http:
        sign_in(page, http)
    expect(row(page, "watched")).to_be_visible()
    offered = page.get_by_role("button", name=re.compile("New|Actions|Suspend$|Delete"))
    assert offered.count() == page.get_by_role("link", name="Pools and nodes").count() == 0
    go(page, "watched")
    go(page, "Terminal")
    expect(page.get_by_text("For members and admins")).to_be_visible()
    assert offered.count() == 0
    tenant.http.delete(f"/v1/api-keys/{key['id']}").raise_for_status()
    expect(page.get_by_role("alert")).to_contain_text("its key was revoked")


def test_a_missing_terminal_and_a_lost_server_are_explained(page, tenant):
    sandbox = tenant.client.create()
    page.route("**/xterm/*", lambda route: route.fulfill(status=404))
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}/terminal")
    press(page, "Open terminal")
    expect(page.get_by_text("The terminal is not installed")).to_be_visible()
    page.context.set_offline(True)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    page.context.set_offline(False)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_list_of_a_thousand_is_searched_and_stays_live(server, page, tenant):
    real = tenant.client.create(name="real")
    copies = """
        INSERT INTO sandboxes SELECT (jsonb_populate_record(sandboxes, jsonb_build_object(
            'id', 'sbx_00000000-0000-7000-8000-' || lpad(n::text, 12, '0'), 'name', 'copy-' || n,
            'state', 'stopped', 'node', null, 'review_at', null,
            'metadata', jsonb_build_object('tens', n / 10)
        ))).* FROM sandboxes, generate_series(1, 1200) AS n WHERE id = $1
    """
    sql(server, copies, real.id)
    try:
        sign_in(page, tenant.http)
        expect(page.get_by_text(re.compile("1.50 of 1,201"))).to_be_visible()
        reads = []
        page.on("request", lambda request: reads.append(request.url))
        real.pause()
        expect(row(page, "real")).to_contain_text("Paused")
        assert [url for url in reads if url.endswith(real.id)]

        press(page, "Next")
        expect(page.locator("tbody tr").first).to_contain_text("copy-1151")
        page.keyboard.press("/")
        page.keyboard.type("TENS=0 copy-7")
        expect(page.locator("tbody a")).to_have_text(["copy-7"])
        page.get_by_role("searchbox").blur()
        page.keyboard.press("j")
        page.keyboard.press("Enter")
        expect(state(page)).to_have_text("Stopped")
    finally:
        sql(server, "DELETE FROM sandboxes WHERE name LIKE 'copy-%'")


def test_an_operations_warning_is_shown(page, tenant):
    tenant.client.volumes.create("data", size_mib=64)
    sandbox = tenant.client.create(volumes={"/data": "data"})
    sign_in(page, tenant.http, f"sandboxes/{sandbox.id}")
    press(page, "Fork")
    answer(page, "Fork")
    expect(page.get_by_role("alert")).to_contain_text("only a copy of volume data")
