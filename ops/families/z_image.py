"""Z-Image, and the other models that are made of Lumina's blocks."""

from .family import Family, Memory
from .naming import Naming, Rule, renames


def _diffusers(names: set[str]) -> list[Rule]:
    rules = renames({"all_x_embedder.2-1": "x_embedder", "all_final_layer.2-1": "final_layer"})
    attention = {"to_q to_k to_v": "qkv", "to_out.0": "out", "norm_q": "q_norm", "norm_k": "k_norm"}
    for stack in ("layers", "noise_refiner", "context_refiner"):
        rules += renames(attention, f"{stack}.#.attention.", f"{stack}.#.attention.")
    return rules


Z_IMAGE = Family(
    "Z-Image",
    r"noise_refiner\.0\.attention\.k_norm\.weight",
    keep=r"dec_net\.",
    int8=r"_refiner\.",
    needs="cap_embedder.0.weight cap_embedder.1.weight x_embedder.weight",
    memory=(Memory(2.8),),
    columns_unread=lambda layer, names: layer == "x_embedder" and "dec_net.cond_embed.weight" not in names,
    columns_read="cap_embedder.1 x_embedder dec_net.input_embedder.embedder.0",
    rows_read="final_layer.linear dec_net.final_layer.linear",
    namings=(Naming("diffusers Z-Image", "noise_refiner.0.attention.norm_k.weight", _diffusers, complete=False),),
)
FIBO_2 = Family("Fibo 2", r"perceiver\.latent_queries", keep=r"perceiver\.")
