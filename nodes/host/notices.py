"""Put the pack's warnings on its nodes, because users do not read the console.

One that arises while a node of the pack runs is part of that node's result. One that arises later, as in a sampler,
is sent to the page, for the nearest node of the pack that the running node has its model from.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec

from comfy_api.latest import io

from ...kernels import log
from .workflow import nearest_pack_nodes

EVENT = "comfy_w6a8.notice"
_NAMES = ("cpu", "cuda", "mps", "xpu", "triton", "kitchen")

Arguments = ParamSpec("Arguments")

_collecting: list[list[str]] = []  # for each running node of the pack. Not by thread: a reader thread may warn
_sent: dict[tuple[str, str], set[str]] = {}  # by the ids of the prompt and of the running node
recent: deque[dict[str, str]] = deque(maxlen=200)  # for a page that was reloading when they were sent


def _sentence(message: str) -> str:
    """Messages are written to follow "W6A8:". A name, such as that of a file or a kernel, keeps its case."""
    first = message.partition(" ")[0]
    return message[:1].upper() + message[1:] if first.isalpha() and first not in _NAMES else message


def server_with_page() -> Any:
    """ComfyUI's server, or None unless a page is open."""
    module = sys.modules.get("server")  # importing it would be slow, and no page can be open without it
    server: Any = getattr(getattr(module, "PromptServer", None), "instance", None)
    return None if server is None or server.client_id is None else server


def _send(message: str) -> None:
    if not (server := server_with_page()) or server.last_node_id is None:
        return
    prompt_id, running = place = server.last_prompt_id, server.last_node_id
    if place not in _sent:
        _sent.clear()
        _sent[place] = set()
    if message in _sent[place]:  # a block says so at every step
        return
    _sent[place].add(message)
    for _, queued_id, prompt, *_ in list(server.prompt_queue.currently_running.values()):
        for node in nearest_pack_nodes(prompt, running) if queued_id == prompt_id else ():
            notice = {"prompt_id": prompt_id, "node": node, "during": running, "text": _sentence(message)}
            recent.append(notice)
            server.send_sync(EVENT, notice, server.client_id)


def _heard(message: str) -> None:
    if not _collecting:
        _send(message)
    elif message not in _collecting[-1]:
        _collecting[-1].append(message)


def warn(message: str) -> None:
    """Unlike `warn_once`, it is logged every time."""
    log.log.warning("W6A8: %s", message)
    _heard(message)


def shown(execute: Callable[Arguments, io.NodeOutput]) -> Callable[Arguments, io.NodeOutput]:
    """For a node's `execute`: its warnings go into its result, which ComfyUI keeps as long as the model."""

    @wraps(execute)
    def with_warnings(*args: Arguments.args, **kwargs: Arguments.kwargs) -> io.NodeOutput:
        _collecting.append(messages := list[str]())
        try:
            output = execute(*args, **kwargs)
        finally:
            _collecting.pop()
        if messages:
            output.ui = (output.ui or {}) | {"warnings": list(map(_sentence, messages))}
        return output

    return with_warnings


log.listeners.append(_heard)
