"""Puts each generated part between its page's markers."""

from pathlib import Path

from tools import ROOT, openapi
from tools.manual import api, cli, limits, settings

DOCS = ROOT / "docs"
BEGIN, END = "<!-- bin/docs writes from here. -->", "<!-- bin/docs writes to here. -->"


def stale(docs: Path = DOCS) -> dict[Path, str]:
    """The pages that differ from the code, each with the text that it should have."""
    document = openapi.current(stable_only=False)
    parts = {
        "cli.md": cli.render(),
        "configuration.md": settings.render(),
        "limits.md": limits.render(),
        "routes.md": api.render(document),
    }
    found = {}
    for name, part in parts.items():
        text = (docs / name).read_text()
        if (wanted := f"{text[: text.index(BEGIN)]}{BEGIN}\n\n{part}\n\n{text[text.index(END) :]}") != text:
            found[docs / name] = wanted
    return found
