"""Three small trained transformers, each with inputs for calibration and other inputs for measuring."""

from __future__ import annotations

import importlib.metadata
import random
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from comfy_w6a8.ops.calibration.prompts import CALIBRATION

# Model-written. They are not among the pack's own, and unlike the prose that the text models are calibrated on.
PROMPTS = (
    "A lighthouse on a rocky coast at dusk, with waves breaking below and gulls overhead.",
    "Portrait of an old fisherman mending his nets in a harbour at sunrise, 85mm lens, film grain, muted colours",
    "Isometric cutaway of a tiny bakery, warm light, flour on the counter, a cat asleep on the windowsill",
    "A woman in a yellow raincoat crosses a neon-lit street in Osaka while the camera slowly tracks to the left",
    "Watercolour of three foxes playing in deep snow under birch trees, loose brushwork, white paper showing",
    "Macro photograph of a dragonfly covered in dew, shallow depth of field, green bokeh background",
    'A vintage travel poster with the words "Visit Saturn" in bold red letters, screen print, two colours',
    "Ruined cathedral overgrown with ferns, shafts of sunlight through the broken roof, matte painting",
)
# Photographs that come with scikit-image.
_PHOTOS = (
    ("astronaut.png", "coffee.png", "rocket.jpg", "brick.png", "coins.png", "hubble_deep_field.jpg"),
    ("chelsea.png", "motorcycle_left.png", "camera.png", "grass.png", "ihc.png", "retina.jpg"),
)


class Subject(NamedTuple):
    network: nn.Module
    calibration: list[Tensor]
    held_out: list[Tensor]
    prompts: list[Tensor]
    built_in: list[Tensor]  # the pack's own calibration prompts
    head: nn.Module | None = None  # from the final hidden state to logits

    def run(self, inputs: list[Tensor]) -> Tensor:
        """The final hidden states, a row for each token."""
        return torch.cat([self.network(batch).last_hidden_state.flatten(0, 1) for batch in inputs])


def texts(repository: str) -> list[list[Tensor]]:
    """4,096 tokens of Python's language reference, 1,024 of other paragraphs of it, and both sets of prompts."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(repository)
    paragraphs = sorted({" ".join(part.split()) for text in topics.values() for part in text.split("\n\n")})
    prose = [text for text in paragraphs if len(text) > 350 and sum(map(str.isalpha, text)) > 0.75 * len(text)]
    random.Random(0).shuffle(prose)
    rows = [ids for ids in tokenizer(prose[:120], truncation=True, max_length=64).input_ids if len(ids) == 64]
    batches = list(torch.tensor(rows[:80]).split(8))
    prompts = ([tokenizer(text, return_tensors="pt").input_ids for text in lines] for lines in (PROMPTS, CALIBRATION))
    return [batches[:8], batches[8:], *prompts]


def _crops(names: tuple[str, ...], count: int) -> list[Tensor]:
    package, chance, batches = importlib.metadata.distribution("scikit-image"), random.Random(0), []
    for name in names:
        photo = Image.open(str(package.locate_file(f"skimage/data/{name}"))).convert("RGB")
        crops = []
        for _ in range(count):
            side = int(min(photo.size) * chance.uniform(0.5, 1))
            left, top = (chance.randint(0, extent - side) for extent in photo.size)
            crop = photo.resize((224, 224), box=(left, top, left + side, top + side))
            crops.append(torch.frombuffer(bytearray(crop.tobytes()), dtype=torch.uint8).view(224, 224, 3))
        batches.append(torch.stack(crops).permute(0, 3, 1, 2) / 127.5 - 1)
    return batches


def _t5(repository: str = "google/flan-t5-base") -> Subject:
    calibration, held_out, prompts, built_in = texts(repository)
    return Subject(
        transformers.T5EncoderModel.from_pretrained(repository, use_kernels=False).float(),
        calibration,
        held_out,
        prompts,
        built_in,
    )


def _smollm(repository: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> Subject:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(repository, use_kernels=False).float()
    calibration, held_out, prompts, built_in = texts(repository)
    return Subject(model.model, calibration, held_out, prompts, built_in, model.lm_head)


def _vit(repository: str = "google/vit-base-patch16-224") -> Subject:
    network = transformers.ViTModel.from_pretrained(repository, add_pooling_layer=False, use_kernels=False)
    return Subject(network, _crops(_PHOTOS[0], 3), _crops(_PHOTOS[1], 3), [], [])


SUBJECTS: dict[str, Callable[[], Subject]] = {"flan-t5-base": _t5, "SmolLM2-135M": _smollm, "ViT-base": _vit}
