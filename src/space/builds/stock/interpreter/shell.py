# mypy: disable-error-code="import-not-found, misc"
"""IPython, with its displays and errors turned into events. It is installed only in the template."""

import re
import subprocess
import traceback
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NoReturn

from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.formatters import JSONFormatter
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from . import results
from .limits import MAX_ERROR_CHARS
from .runs import Event, error

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _LastValue(DisplayHook):
    def write_output_prompt(self) -> None:
        pass

    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        self.shell.show(results.event_of(format_dict, is_main=True))

    def finish_displayhook(self) -> None:
        pass


class _Displays(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        self.shell.show(results.event_of(data, is_main=False))

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):
    show: Callable[[Event], None]

    @classmethod
    def create(cls, show: Callable[[Event], None], run_awaiting: Callable[..., Any]) -> "Shell":
        config = Config({"HistoryManager": {"enabled": False}})
        shell: Shell = cls.instance(
            config=config,
            colors="nocolor",
            display_page=True,
            displayhook_class=_LastValue,
            display_pub_class=_Displays,
        )
        shell.show, shell.loop_runner, shell._shown = show, run_awaiting, []
        formatters = shell.display_formatter.formatters
        for media_type, by_type in results.EXTRACTORS.items():
            if media_type not in formatters:
                formatter = formatters[media_type] = JSONFormatter(parent=shell.display_formatter)
                formatter.print_method = "_repr_nothing_"
                shell.display_formatter.active_types += [media_type]
            for kind, extract in by_type.items():
                formatters[media_type].for_type(kind, extract)
        # Text is wanted as it is, without quotes or escapes; but not within a list.
        formatters["text/plain"].for_type(str, _print_text)
        warnings.filterwarnings("ignore", "To exit: use")
        return shell

    def execute(self, code: str) -> Event | None:
        """The cell's error, if it has one."""
        self._shown: list[tuple[BaseException, str]] = []
        outcome = self.run_cell(code, store_history=True)
        self.history_manager.outputs.clear()
        failure = outcome.error_in_exec if outcome.error_before_exec is None else outcome.error_before_exec
        if failure is None and self._shown:  # In a `_repr_html_`, say, or while a figure was drawn.
            failure = self._shown[0][0]
        return None if failure is None else self.describe(failure)

    def describe(self, failure: BaseException) -> Event:
        shown = next((text for each, text in self._shown if each is failure), None)
        text = shown or "".join(traceback.format_exception(failure))
        try:
            value = str(failure)
        except Exception:  # noqa: BLE001
            value = "<its str() failed>"
        return error(type(failure).__name__, value[:MAX_ERROR_CHARS], text[-MAX_ERROR_CHARS:])

    def system(self, command: str) -> None:
        """For `!command`. IPython's own would merge the two streams, and swallow an interrupt."""
        expanded = self.var_expand(command, depth=1)
        self.user_ns["_exit_code"] = subprocess.call(["/bin/bash", "-c", expanded])

    def ask_exit(self) -> NoReturn:
        raise SystemExit

    def enable_gui(self, gui: str | None = None) -> None:
        pass

    def _showtraceback(self, kind: type, failure: BaseException, lines: list[str]) -> None:
        """Private by name, but IPython documents it as the method for a subclass to override."""
        self._shown.append((failure, _COLOUR.sub("", self.InteractiveTB.stb2text(lines))))

    def _tee(self, channel: str) -> AbstractContextManager[None]:
        """IPython would keep a copy of all output, and has no setting to stop that. Its version is pinned."""
        return nullcontext()


def _print_text(text: str, printer: Any, is_cycle: bool) -> None:
    printer.text(str(text) if len(printer.stack) == 1 else repr(text))
