import importlib.util
import shutil

import pytest

from space.model import limits
from space.settings import Settings
from tools import openapi
from tools.manual import pages, source


def test_the_manual_is_as_new_as_the_code():
    stale = [page.name for page in pages.stale()]
    assert not stale, f"{', '.join(stale)} no longer match the code: run `bin/docs`"


def test_a_changed_limit_makes_its_page_stale(tmp_path, monkeypatch):
    docs = shutil.copytree(pages.DOCS, tmp_path / "docs")
    monkeypatch.setattr(limits, "MAX_BODY_BYTES", 7 * limits.MIB)
    assert (
        "| A request's body, except for files and uploads | 7 MiB |" in pages.stale(docs)[docs / "limits.md"]
    )


def test_every_setting_has_a_row():
    page = (pages.DOCS / "configuration.md").read_text()
    assert [name for name in Settings.model_fields if f"\n| `{name}` |" not in page] == []
    assert "| `port` | `8080` | from 0 to 65,535 |" in page


def test_commands_are_listed_with_their_arguments_and_options():
    page = (pages.DOCS / "cli.md").read_text()
    assert "\n| `space fork SANDBOX` | `--count/-n` " in page
    assert "\n| `space admin nodes invite [NAME]` | `--data-plane` " in page


def test_every_websocket_has_a_row():
    routes = openapi.routes(openapi.current(stable_only=False)).values()
    paths = [route["x-websocket"]["path"] for route in routes if "x-websocket" in route]
    assert paths
    page = (pages.DOCS / "routes.md").read_text()
    assert [path for path in paths if f"\n| `GET {path}` |" not in page] == []


@pytest.mark.parametrize("text", ["# --- Sizes\nMAX_NEW = 1\n", 'MAX_NEW = 1\n"""New."""\n'])
def test_a_name_without_a_description_or_a_heading_is_refused(tmp_path, text):
    (tmp_path / "module.py").write_text(text)
    spec = importlib.util.spec_from_file_location("module", tmp_path / "module.py")
    with pytest.raises(source.Undocumented, match=r"MAX_NEW .* needs a docstring"):
        source.sections(importlib.util.module_from_spec(spec), {"MAX_NEW"})
