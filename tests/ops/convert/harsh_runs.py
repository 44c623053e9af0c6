"""Conversions under harsh conditions, which need a process of their own. Takes a job and a folder. Linux only."""

import multiprocessing
import random
import re
import resource
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import testbed  # noqa: F401  (makes the pack importable)
from comfy_w6a8.nodes.cli.main import main


def _start(*arguments, limit=0):
    """A forked conversion, which spends none of its life importing torch."""

    def run():
        if limit:
            used = int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
            resource.setrlimit(resource.RLIMIT_DATA, (used + limit, used + limit))
        sys.exit(main([*map(str, arguments), "--device", "cpu"]))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def _finish(*arguments, limit=0):
    process = _start(*arguments, limit=limit)
    process.join()
    assert process.exitcode == 0


def _blocks():
    return {f"blocks.{i // 2}.fc{i % 2}.weight": torch.randn(256, 256) for i in range(16)}


def kill(folder):
    source, output, moments = folder / "a.safetensors", folder / "out" / "b.safetensors", random.Random(0)
    save_file(_blocks(), source)
    assert main([str(source), "-o", str(output), "--device", "cpu"]) == 0
    whole, start, caught_writing = output.read_bytes(), time.perf_counter(), 0
    _finish(source, "-o", output, "--force")
    duration = time.perf_counter() - start
    for attempt in range(20):
        if replacing := attempt % 2:
            process = _start(source, "-o", output, "--force")
        else:
            output.unlink()
            process = _start(source, "-o", output)
        time.sleep(moments.uniform(0, duration))
        process.kill()
        process.join()
        assert output.read_bytes() == whole if output.exists() else not replacing
        caught_writing += any(output.parent.glob("*.partial"))
        _finish(source, "-o", output)
        assert list(output.parent.iterdir()) == [output] and output.read_bytes() == whole
    print(f"{caught_writing} of 20 kills left a partial file")
    assert caught_writing


def squeeze(folder):
    """Sources of twice the memory that the process may take. The limit counts private mappings, as Windows does."""
    import gguf

    limit = 160 << 20
    state = _blocks() | {f"table{i}.weight": torch.zeros(1024, 2048) for i in range(2 * limit >> 23)}
    save_file(state, folder / "a.safetensors")
    torch.save(state, folder / "b.ckpt")
    writer = gguf.GGUFWriter(folder / "c.gguf", "flux")
    for name, tensor in state.items():
        writer.add_tensor(name, tensor.numpy())
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    for name in ("a.safetensors", "b.ckpt", "c.gguf"):
        _finish(folder / name, "-o", folder / "out.safetensors", limit=limit)
        assert (folder / "out.safetensors").stat().st_size > 2 * limit
        (folder / "out.safetensors").unlink()
        (folder / name).unlink()


if __name__ == "__main__":
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    {"kill": kill, "squeeze": squeeze}[sys.argv[1]](Path(sys.argv[2]))
