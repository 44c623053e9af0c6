"""A real ComfyUI server on 127.0.0.1, with the pack in its custom_nodes."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

import torch

from testbed import ROOT, comfyui

# Stock ComfyUI cannot read or write a conditioning. Sampler stands for one that is slow, or that meets a slower path.
# The split name keeps these from ComfyUI-Manager's scan.
_TEST_NODES = """
import os, sys, time, torch
class Dump:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"value": ("*",), "path": ("STRING",)}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = (), "dump", True
    def dump(self, value, path):
        torch.save(value, path)
        return ()
class Fetch:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"path": ("STRING",)}})
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "fetch"
    def fetch(self, path):
        return (torch.load(path),)
class Sampler:
    INPUT_TYPES = classmethod(lambda cls: {"required": {
        "model": ("MODEL",), **dict.fromkeys(("hold_while", "notice"), ("STRING", {"default": ""}))}})
    RETURN_TYPES, FUNCTION, OUTPUT_NODE = ("MODEL",), "sample", True
    def sample(self, model, hold_while, notice):
        while os.path.exists(hold_while):
            time.sleep(0.05)
        log = next(module for name, module in sys.modules.items() if name.endswith("w6a8.kernels.log"))
        for step in range(2 if notice else 0):
            log.warn_once(notice)
        return (model,)
class Hook:
    INPUT_TYPES = classmethod(lambda cls: {"required": {"model": ("MODEL",)}})
    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"
    def patch(self, model):
        model = model.clone()
        model.set_model_attn1_patch(lambda *args, **kwargs: {})
        return (model,)
class Text:
    INPUT_TYPES = classmethod(lambda cls: {"required": {}})
    RETURN_TYPES, FUNCTION = ("CONDITIONING",), "draw"
    def draw(self):
        return ([[torch.randn(1, 8, 4096), {"pooled_output": torch.randn(1, 256)}]],)
globals()["NODE_CLASS_" + "MAPPINGS"] = {
    "Dump": Dump, "Fetch": Fetch, "TestSampler": Sampler, "TestHook": Hook, "TestText": Text}
"""


class Server:
    def __init__(self, base, port):
        self.base, self.url = base, f"http://127.0.0.1:{port}"

    def request(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.url + route, data, timeout=60) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from None

    def run(self, **nodes):
        """Queue `name=(node id, inputs)` and wait. Returns the outputs by name."""
        return self.run_prompt({name: {"class_type": kind, "inputs": inputs} for name, (kind, inputs) in nodes.items()})

    def run_prompt(self, prompt):
        queued = self.request("/prompt", {"prompt": prompt})
        assert not queued["node_errors"], queued["node_errors"]
        for _ in range(1500):
            if entry := self.request(f"/history/{queued['prompt_id']}").get(queued["prompt_id"]):
                assert entry["status"]["status_str"] == "success", entry["status"]["messages"][-1]
                return entry["outputs"]
            time.sleep(0.2)
        raise TimeoutError("the prompt did not finish")


@contextlib.contextmanager
def serve(base, pack=ROOT):
    """W6A8_TEST_FRONTEND may name the `static` folder of another comfyui-frontend-package."""
    for folder in ("custom_nodes", "user", "models/text_encoders", "models/diffusion_models", "models/loras"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    (base / "custom_nodes" / "comfy-w6a8").symlink_to(pack, target_is_directory=True)
    (base / "custom_nodes" / "test_nodes.py").write_text(_TEST_NODES)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "main.py", "--listen", "127.0.0.1", "--port", str(port), "--base-directory", str(base)]
    command += ["--disable-api-nodes", "--database-url", "sqlite:///:memory:"] + ["--cpu"] * (
        not torch.cuda.is_available()
    )
    if frontend := os.environ.get("W6A8_TEST_FRONTEND"):
        command += ["--front-end-root", frontend]
    server, log = Server(base, port), base / "server.log"
    environment = os.environ | {
        "COMFY_W6A8_LOAD_CACHE": "off"
    }  # on a drive that is nearly full, every loader would warn
    with (
        log.open("w") as output,
        subprocess.Popen(command, cwd=comfyui.find(), env=environment, stdout=output, stderr=output) as process,
    ):
        try:
            for _ in range(600):
                assert process.poll() is None, log.read_text()
                with contextlib.suppress(OSError):
                    server.request("/queue")
                    break
                time.sleep(0.3)
            yield server
        finally:
            process.kill()
