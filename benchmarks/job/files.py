"""Model files of random weights on ComfyUI's classes, written as fast as the drive takes them.

Every block of a model holds the same weights, so only one is drawn and encoded. `comfyui.start()` comes first.
"""

from __future__ import annotations

import copy
import io
import json
import pkgutil
import re
import shutil
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from testbed import comfyui, random_models, stored_weights
from testbed.families import FAMILIES, distribution

from .workflows import PROMPT

State = dict[str, Tensor]
Store = Callable[[Tensor], State]  # from a layer's weight to its tensors, by their last names

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL_TEXT_WIDTH = 64
_DTYPE_NAMES = {
    torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.float8_e4m3fn: "F8_E4M3",
    torch.int8: "I8", torch.uint8: "U8",
}  # fmt: skip
_BLOCK_NUMBER = re.compile(r"(blocks?|layers)\.\d+\.")
_THREADS, _CHUNK = 12, 64 << 20
_LORA_RANK = 64

# ComfyUI knows T5-XXL by this weight's rows, and reads all its other sizes from these files.
_T5_SIGNATURE = "encoder.block.23.layer.1.DenseReluDense.wi_1.weight"
_SMALL_T5 = {
    "t5_config_xxl.json": {"num_layers": 1, "d_ff": 256, "num_heads": 4, "d_model": SMALL_TEXT_WIDTH},
    "umt5_config_xxl.json": {"num_layers": 1, "d_ff": 256, "num_heads": 4, "d_model": SMALL_TEXT_WIDTH},
}
_SMALL_METADATA = {"config": json.dumps({"transformer": {"text_dim": SMALL_TEXT_WIDTH}})}  # Wan's is not detected


def dense(weight: Tensor) -> State:
    return {"weight": weight}


def is_block_matrix(name: str, like: Tensor) -> bool:
    return bool(_BLOCK_NUMBER.search(name)) and like.dim() == 2 and "relative_attention_bias" not in name


def diffusion_model(family_name: str, small: bool, **changes: Any) -> nn.Module:
    family = FAMILIES[family_name]
    config = family.config | family.sizes["real"].config | changes
    if small:
        config |= {key: value for key, value in family.sizes["small"].config.items() if key != "context_in_dim"}
    return pkgutil.resolve_name(family.module)(**copy.deepcopy(config), **random_models.on_meta())


def state_of(module: nn.Module, store: Store, dtype: torch.dtype, seed: int = 0, repeated: bool = True) -> State:
    """On the CPU, with the matrices of its blocks as `store` gives them."""
    made: dict[str, State] = {}
    state: State = {}
    for name, like in module.state_dict().items():
        layer, _, last = name.rpartition(".")
        kind = _BLOCK_NUMBER.sub(r"\1.", name) if repeated else name
        if kind not in made:
            generator = torch.Generator(DEVICE).manual_seed(zlib.crc32(kind.encode(), seed))
            weight = torch.empty(like.shape, device=DEVICE).normal_(*distribution(name, like), generator=generator)
            if name.endswith("SelfAttention.q.weight"):  # T5 leaves it to training to keep attention scores small
                weight /= 8
            parts = store(weight.to(dtype)) if is_block_matrix(name, like) else {last: weight.to(dtype)}
            made[kind] = {part: tensor.cpu() for part, tensor in parts.items()}
        state |= {f"{layer}.{part}".lstrip("."): tensor for part, tensor in made[kind].items()}
    return state


def clip_l() -> State:
    return state_of(random_models.clip_module(), dense, torch.float16)


def t5(config_file: str, small: bool) -> State:
    module = random_models.t5_module(config_file, **(_SMALL_T5[config_file] if small else {}))
    state = state_of(module, stored_weights.scaled_fp8, torch.float16)
    return state | {_T5_SIGNATURE: torch.ones(10240, 1, dtype=torch.float16)} if small else state


def umt5(small: bool) -> State:
    import sentencepiece

    tokenizer = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([PROMPT]), model_writer=tokenizer, model_type="char", minloglevel=2,
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1,
    )  # fmt: skip
    return t5("umt5_config_xxl.json", small) | {"spiece_model": torch.tensor(list(tokenizer.getvalue())).byte()}


def copy_comfy_with_small_t5(folder: Path) -> None:
    """The stock loaders take no size for T5. On the path, this copy's configuration files give them the small one."""
    shutil.copytree(Path(comfyui.find() or "", "comfy"), folder / "comfy")
    for name, changes in _SMALL_T5.items():
        path = folder / "comfy" / "text_encoders" / name
        path.write_text(json.dumps(json.loads(path.read_bytes()) | changes), encoding="utf-8")


def lora(module: nn.Module, seed: int) -> State:
    """On every matrix of every block, which it changes by about 5%."""

    def factors(weight: Tensor) -> State:
        up = weight.new_empty(len(weight), _LORA_RANK).normal_(0, 0.05 * _LORA_RANK**-0.5)
        return {"lora_up.weight": up, "lora_down.weight": weight[:_LORA_RANK]}

    torch.manual_seed(seed)
    state = state_of(module, factors, torch.float16, seed)
    return {f"diffusion_model.{name}": tensor for name, tensor in state.items() if ".lora_" in name}


def write(path: Path, state: State, small: bool) -> None:
    """The file appears whole or not at all."""
    size = sum(tensor.nbytes for tensor in state.values())
    if shutil.disk_usage(path.parent).free < size + (1 << 20):
        raise SystemExit(f"{path.parent} lacks the {size / 1e9:.1f} GB for {path.name}. Give another --folder.")
    partial = path.with_suffix(".partial")
    if path.suffix == ".gguf":
        _write_gguf(partial, state)
    else:
        _write_safetensors(partial, state, _SMALL_METADATA if small else {})
    partial.replace(path)


def _write_safetensors(path: Path, state: State, metadata: dict[str, str]) -> None:
    """Through a mapping, because the system lets only one thread at a time call `write` on a file."""
    entries, chunks, end = {}, [], 0
    for name, tensor in sorted(state.items(), key=lambda item: (-item[1].itemsize, item[1].nbytes % 16 > 0)):
        raw, start, end = tensor.reshape(-1).view(torch.uint8).numpy(), end, end + tensor.nbytes
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
        chunks += [(start + at, raw[at : at + _CHUNK]) for at in range(0, len(raw), _CHUNK)]
    header = json.dumps({"__metadata__": metadata, **entries}).encode()
    header += b" " * (-(8 + len(header)) % 64)
    path.write_bytes(len(header).to_bytes(8, "little") + header)

    mapped = np.memmap(path, np.uint8, "r+", offset=8 + len(header), shape=end)
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(lambda chunk: np.copyto(mapped[chunk[0] : chunk[0] + len(chunk[1])], chunk[1]), chunks))
    mapped.flush()  # or the drive would still be busy during the first run


def _write_gguf(path: Path, state: State) -> None:
    """Of a Flux. Its tensors of bytes are Q8_0 blocks."""
    import gguf

    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in state.items():
        if tensor.dtype == torch.uint8:
            writer.add_tensor(name, tensor.numpy(), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
        else:
            writer.add_tensor(name, (tensor.half() if tensor.dim() > 1 else tensor.float()).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
