"""What a Python cell displays, as `result` events."""

import importlib
import math
import warnings
from base64 import b64encode
from collections.abc import Callable
from datetime import date, time
from enum import Enum
from typing import Any

from .limits import MAX_TABLE_VALUES
from .runs import Event

_DATA = "application/vnd.space.data+json"
_CHART = "application/vnd.space.chart+json"
_TEXTS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "application/javascript": "javascript",
}
_OTHERS = {
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    _DATA: "data",
    _CHART: "chart",
}


def event_of(forms: dict[str, Any], *, is_main: bool) -> Event:
    event: Event = {"type": "result", "is_main_result": is_main}
    for media_type, form in forms.items():
        if media_type in _TEXTS:
            event[_TEXTS[media_type]] = form.decode(errors="replace") if type(form) is bytes else str(form)
        elif media_type in _OTHERS:
            event[_OTHERS[media_type]] = _plain(form)
        else:
            event.setdefault("extra", {})[str(media_type)] = _plain(form)
    return event


def _plain(value: Any) -> Any:
    """In strict JSON's types: JavaScript's parser refuses NaN."""
    match value:
        case Enum():
            return _plain(value.value)
        case None | bool() | int() | str():
            return value
        case float():
            return value if math.isfinite(value) else None
        case bytes():
            return b64encode(value).decode()
        case dict():
            return {str(key): _plain(each) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each) for each in value]
        case _ if type(value).__name__ in ("NAType", "NaTType"):
            return None
        case date() | time():
            return value.isoformat()
        case _ if type(value).__module__ == "numpy" and hasattr(value, "tolist"):
            listed = value.tolist()
            return str(value) if type(listed) is type(value) else _plain(listed)
    return str(value)


def _columns(frame: Any) -> dict[str, Any] | None:
    if frame.size > MAX_TABLE_VALUES:
        return None
    return {str(name): column.tolist() for name, column in frame.items()}


def _json(value: Any) -> Any:
    """A dict or a list, if it holds only JSON's own types and not too many values."""
    unseen, room = [value], MAX_TABLE_VALUES
    while unseen:
        each = unseen.pop()
        if isinstance(each, dict | list | tuple):
            if (room := room - len(each)) < 0:  # This also ends a cycle.
                return None
            unseen += each.values() if isinstance(each, dict) else each
        elif not isinstance(each, str | float | int | None) or (
            type(each) is int and each.bit_length() > 1024
        ):
            return None
    try:
        return _plain(value)
    except RecursionError:
        return None


def _chart(figure: Any) -> Any:
    lines = (line.get_xydata() for axes in figure.axes for line in axes.lines)
    dots = (group.get_offsets() for axes in figure.axes for group in axes.collections)
    if sum(map(len, (*lines, *dots))) > MAX_TABLE_VALUES:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module("e2b_charts").chart_figure_to_dict(figure) or None
    except Exception:  # noqa: BLE001
        return None  # It knows only some kinds of figure, and the picture matters more.


EXTRACTORS: dict[str, dict[type | str, Callable[[Any], Any]]] = {
    "application/json": {dict: _json, list: _json},
    _DATA: {"pandas.DataFrame": _columns, "pandas.core.frame.DataFrame": _columns},
    # Its base class, since IPython clears every formatter of Figure itself when it sets up its own.
    _CHART: {"matplotlib.figure.FigureBase": _chart},
}
"""More forms than IPython's own. A type is given by name so that its package need not be imported."""
