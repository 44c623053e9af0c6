"""What the pack's page asks the server. Both routes only read."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import Any

import folder_paths
from aiohttp import web

from ...ops.errors import W6A8Error
from ..host import notices
from ..inspection.stock_support import stock_problem

_MODEL_FOLDERS = ("diffusion_models", "text_encoders", "checkpoints", "vae")


def _job(queue: Any, prompt_id: str) -> dict[str, Any]:
    """ComfyUI itself gives a running job's prompt only along with the whole queue, which can take megabytes."""
    running, waiting = queue.get_current_queue_volatile()
    if any(item[1] == prompt_id for item in waiting):
        return {"state": "waiting"}
    ended = queue.get_history(prompt_id=prompt_id).get(prompt_id)
    item = ended["prompt"] if ended else next((item for item in running if item[1] == prompt_id), None)
    if item is None:
        return {"state": "unknown"}

    _, _, prompt, extra_data, targets, *_ = item
    workflow = (extra_data.get("extra_pnginfo") or {}).get("workflow") or {}
    job = {
        "state": "running",
        "workflow_id": workflow.get("id"),
        "prompt": {key: {"class_type": node["class_type"], "inputs": node["inputs"]} for key, node in prompt.items()},
        "targets": targets,
        "notices": [notice for notice in list(notices.recent) if notice["prompt_id"] == prompt_id],
    }
    if ended:
        job |= {"state": "ended", "outputs": ended["outputs"], "messages": dict(ended["status"]["messages"])}
    return job


def _stock_problem(folder: str, name: str) -> str:
    if name.lower().endswith(".gguf"):
        return "loads only with ComfyUI-GGUF"
    if not (path := folder_paths.get_full_path(folder, name)):
        return "is not on this machine, so it was not checked"
    try:
        return stock_problem(Path(path))
    except (W6A8Error, OSError):
        return "cannot be read by the W6A8 loaders, so it was not checked"


def add_to(server: Any) -> None:
    async def job(request: web.Request) -> web.Response:
        return web.json_response(_job(server.prompt_queue, request.match_info["prompt_id"]))

    async def stock_support(request: web.Request) -> web.Response:
        if (folder := request.query.get("folder")) not in _MODEL_FOLDERS:
            raise web.HTTPBadRequest(text=f"folder must be one of {', '.join(_MODEL_FOLDERS)}")
        problem = await asyncio.to_thread(_stock_problem, folder, request.query.get("name", ""))
        return web.json_response({"problem": problem})

    server.routes.get("/comfy_w6a8/jobs/{prompt_id}")(job)
    server.routes.get("/comfy_w6a8/stock_support")(stock_support)
