"""One start of ComfyUI, by its own main.py, that takes workflows from a pipe in place of a browser.

It runs by its path, with ComfyUI's flags, so that nothing of the checkout is imported before ComfyUI loads the pack.
Each line that it reads names a method of `Worker` and its arguments, and it answers each with a line.
"""

from __future__ import annotations

import cProfile
import importlib
import io
import json
import os
import pstats
import sys
import threading
import time
import uuid
from typing import Any

_PROFILE_LINES = 45


class Run:
    """What ComfyUI tells the browser about one workflow, with the time of each message."""

    def __init__(self, profiled: bool) -> None:
        self.marks: list[tuple[str | None, float]] = []  # a node begins, or with None the workflow ends
        self.first_steps: dict[str, float] = {}  # by node: seconds until its progress bar first moved
        self.shown: dict[str, Any] = {}
        self.error = ""
        self.profile = cProfile.Profile() if profiled else None
        self.done = threading.Event()

    def hear(self, event: str, data: Any, client: str | None = None) -> None:
        """On the thread that runs the nodes."""
        if event == "execution_start" and self.profile:
            self.profile.enable()
        elif event == "executing" and data["node"]:
            self.marks.append((data["node"], _now()))
        elif event == "progress" and data["value"] and data["node"] not in self.first_steps:
            self.first_steps[data["node"]] = _now() - self.marks[-1][1]
        elif event == "executed":
            self.shown[data["node"]] = data["output"] or {}
        elif event == "execution_error":
            self.error = f"{data['node_type']}: {data['exception_message']}"
        elif event == "executing":
            self.marks.append((None, _now()))
            if self.profile:
                self.profile.disable()
            self.done.set()

    def profile_text(self) -> str:
        text = io.StringIO()
        if self.profile:
            statistics = pstats.Stats(self.profile, stream=text)
            statistics.sort_stats("cumulative").print_stats(_PROFILE_LINES)
            statistics.sort_stats("tottime").print_stats(_PROFILE_LINES // 2)
        return text.getvalue()


def _now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def _with_defaults(node_id: str, given: dict[str, Any]) -> dict[str, Any]:
    """As the editor fills a new node's widgets. `execute` may have other defaults, for old workflows."""
    import nodes

    declared, inputs = nodes.NODE_CLASS_MAPPINGS[node_id].INPUT_TYPES(), {}
    for name, (kind, *rest) in (declared["required"] | declared.get("optional", {})).items():
        options = rest[0] if rest else {}
        choices = kind if isinstance(kind, list) else options.get("options")
        if "default" in options:
            inputs[name] = options["default"]
        elif choices:
            inputs[name] = choices[0]
    return inputs | given


class Worker:
    def __init__(self) -> None:
        import comfy.options

        comfy.options.enable_args_parsing()
        cuda_malloc = importlib.import_module("cuda_malloc")  # before torch
        main: Any = importlib.import_module("main")
        main.cuda_malloc = cuda_malloc  # it imports that only when it runs as a script
        self.loop, self.server, _ = main.start_comfyui()  # it listens on no port until the third value is called

    def begin(self, pack: str | None, card: int) -> dict[str, Any]:
        """Make the card report `card` bytes in all, and load the pack. Ballast has already taken the rest."""
        import comfy.memory_management
        import comfy.model_management as memory
        import torch

        import nodes

        allocator = "none"
        if torch.cuda.is_available():
            allocator, real = torch.cuda.get_allocator_backend(), torch.cuda.mem_get_info
            torch.cuda.mem_get_info = lambda device=None: (real(device)[0], card)
            memory.total_vram = card / 2**20

        began = time.perf_counter()
        if pack and not self.loop.run_until_complete(nodes.load_custom_node(pack)):
            raise RuntimeError("ComfyUI could not load the pack")
        return {
            "import_seconds": time.perf_counter() - began,
            "free": memory.get_free_memory(),
            "total": memory.get_total_memory(),
            "allocator": allocator,
            "dynamic_vram": comfy.memory_management.aimdo_enabled,
            "pinned_memory": memory.MAX_PINNED_MEMORY > 0,
        }

    def run(self, workflow: dict[str, Any], profiled: bool) -> dict[str, Any]:
        import comfy.model_management as memory
        import execution
        import torch

        prompt = {
            name: {"class_type": node_id, "inputs": _with_defaults(node_id, inputs)}
            for name, (node_id, inputs) in workflow.items()
        }
        prompt, key = self.server.trigger_on_prompt({"prompt": prompt})["prompt"], str(uuid.uuid4())
        _, error, outputs, node_errors = self.loop.run_until_complete(execution.validate_prompt(key, prompt, None))
        if error or node_errors:
            raise RuntimeError(f"ComfyUI refused the workflow: {node_errors or error}")

        run, began = Run(profiled), time.perf_counter()
        self.server.send_sync = run.hear
        self.server.prompt_queue.put((0, key, prompt, {"client_id": "benchmark"}, outputs, {}))
        run.done.wait()
        if run.error:
            raise RuntimeError(run.error)

        # RAM that torch pins is mapped as shared, so the process's private RAM leaves it out.
        pinned = torch.cuda.host_memory_stats() if torch.cuda.is_available() else {}
        time.sleep(0.5)  # ComfyUI collects garbage after a workflow, which would delay the next
        return {
            "seconds": run.marks[-1][1] - began,
            "nodes": {node: end - start for (node, start), (_, end) in zip(run.marks, run.marks[1:], strict=False)},
            "first_steps": run.first_steps,
            "shown": run.shown,
            "pinned_by_torch": pinned.get("allocated_bytes.peak", 0),
            "on_the_card": [(one.model_loaded_memory(), one.model_memory()) for one in memory.current_loaded_models],
            "profile": run.profile_text(),
        }


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what ComfyUI prints goes to its log
    del sys.path[0]  # this folder. ComfyUI comes from PYTHONPATH
    worker = Worker()
    print("{}", file=answers)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments), default=str), file=answers)


if __name__ == "__main__":
    _serve()
