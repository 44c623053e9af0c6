"""What a layer's name says about its kind. Files hold nothing else that would tell."""

from __future__ import annotations

import re

# ACE-Step has Linear layers called embed_tokens, under other parents. A CLIP in a checkpoint must stay dense.
_EMBEDDING = re.compile(
    r"(^|\.)(shared|(model|language_model|encoder|decoder|thinker)\.embed_tokens\w*)$"
    r"|^(embed_tokens|text_model\.embeddings\.token_embedding)$"
)
_HEAD = re.compile(r"(^|\.)lm_head(_pruned)?$")
_TOWER = re.compile(
    r"(^|\.)(visual|vision(_model|_tower|_encoder)?|audio_(model|tower|encoder)|multi_?modal_projector)\."
)
_BANK = re.compile(r"(^|\.)experts\.[a-z]\w*$")
_MODULATION = re.compile(r"(^|[._])(mod[cx]*|modulations?|adaln\w*)([._]|$)|norm\w*\.linear$", re.IGNORECASE)


def is_embedding(layer: str) -> bool:
    """A table with a row for each token."""
    return bool(_EMBEDDING.search(layer))


def is_vocabulary(layer: str) -> bool:
    """A token embedding, or the head that turns hidden states into logits."""
    return is_embedding(layer) or bool(_HEAD.search(layer))


def is_bank(layer: str) -> bool:
    """The same layer of all experts of a mixture, stacked."""
    return bool(_BANK.search(layer))


def is_in_tower(name: str) -> bool:
    """In the part of a language model that takes pictures or sound."""
    return bool(_TOWER.search(name))


def is_modulation(layer: str) -> bool:
    """It turns the timestep into the scales, shifts and gates of a block."""
    return bool(_MODULATION.search(layer))


def needs_calibration(layer: str) -> bool:
    """The others lack statistics by their nature: a modulation layer, for one, sees a single row at each step."""
    return not (is_vocabulary(layer) or is_bank(layer) or is_modulation(layer))
