"""Warnings that are said once."""

import logging
from functools import cache

log = logging.getLogger("comfy_w6a8")


@cache
def warn_once(message: str) -> None:
    log.warning("W6A8: %s", message)


def cause(error: BaseException) -> str:
    """An error as one line; compilers write pages."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:200]} ... {text[-200:]}"
