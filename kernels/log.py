"""Warnings that are logged once. Listeners hear each one every time, so that they can show it where it arose."""

import logging
from collections.abc import Callable
from functools import cache

log = logging.getLogger("comfy_w6a8")
listeners: list[Callable[[str], None]] = []


def printable(text: str) -> str:
    """`text` without the control characters that a name in a file could send to a terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), ()
    return True


log.addFilter(_make_printable)


@cache
def log_once(message: str) -> None:
    log.warning("W6A8: %s", message)


def warn_once(message: str) -> None:
    log_once(message)
    for listener in listeners:
        listener(message)


def cause(error: BaseException) -> str:
    """An error as one line; compilers write pages."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
