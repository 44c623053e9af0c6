"""SD3, and the UNets of SD1, SD2, SDXL and SVD."""

from .family import Family, Memory
from .naming import ADDED_QKV, FINAL, QKV, Naming, Rule, count, ff, mlp, renames, swap_halves


def _sd3(names: set[str]) -> list[Rule]:
    top = {
        "pos_embed.proj": "x_embedder.proj", "pos_embed.pos_embed": "pos_embed",
        "context_embedder": "context_embedder", "proj_out": "final_layer.linear",
        **mlp("time_text_embed.timestep_embedder", "t_embedder.mlp"),
        **mlp("time_text_embed.text_embedder", "y_embedder.mlp"),
    }  # fmt: skip
    block = {
        ADDED_QKV: "context_block.attn.qkv", "attn.to_add_out": "context_block.attn.proj",
        "attn.norm_added_q": "context_block.attn.ln_q", "attn.norm_added_k": "context_block.attn.ln_k",
        "norm1.linear": "x_block.adaLN_modulation.1", "norm1_context.linear": "context_block.adaLN_modulation.1",
        **ff("ff", "x_block.mlp", "fc1", "fc2"), **ff("ff_context", "context_block.mlp", "fc1", "fc2"),
    }  # fmt: skip
    for attention in ("attn", "attn2"):
        parts = {"to_out.0": "proj", "norm_q": "ln_q", "norm_k": "ln_k"}
        block |= {f"{attention}.{old}": f"x_block.{attention}.{new}" for old, new in parts.items()}
        block[QKV.replace("attn", attention)] = f"x_block.{attention}.qkv"
    last = count(names, "transformer_blocks") - 1  # its text stream ends in a final modulation
    ending = Rule(
        f"joint_blocks.{last}.context_block.adaLN_modulation.1",
        (f"transformer_blocks.{last}.norm1_context.linear",),
        swap_halves,
    )
    return [*renames(top), *FINAL, ending, *renames(block, "transformer_blocks.#.", "joint_blocks.#.")]


def _unet(names: set[str]) -> list[Rule]:
    table = {"conv_in": "input_blocks.0.0", "conv_norm_out": "out.0", "conv_out": "out.2"}
    table |= mlp("time_embedding", "time_embed") | {"mid_block.attentions.0": "middle_block.1"}
    table |= mlp("add_embedding", "label_emb.0") | mlp("class_embedding", "label_emb.0")
    resnets = {"mid_block.resnets.0": "middle_block.0", "mid_block.resnets.1": "middle_block.2"}
    for way, stack, index in (("down", "input_blocks", 1), ("up", "output_blocks", 0)):
        for level in (f"{way}_blocks.{number}" for number in range(count(names, f"{way}_blocks"))):
            for step in range(count(names, f"{level}.resnets")):
                resnets[f"{level}.resnets.{step}"] = f"{stack}.{index}.0"
                table[f"{level}.attentions.{step}"] = f"{stack}.{index}.1"
                index += 1
            if way == "down":
                table[f"{level}.downsamplers.0.conv"] = f"{stack}.{index}.0.op"
                index += 1
            else:
                table[f"{level}.upsamplers.0"] = (
                    f"{stack}.{index - 1}.{2 if count(names, f'{level}.attentions') else 1}"
                )
    resnet = {
        "norm1": "in_layers.0", "conv1": "in_layers.2", "time_emb_proj": "emb_layers.1",
        "norm2": "out_layers.0", "conv2": "out_layers.3", "conv_shortcut": "skip_connection",
    }  # fmt: skip
    return renames(table) + [rule for old, new in resnets.items() for rule in renames(resnet, f"{old}.", f"{new}.")]


SD3 = Family(
    "SD3",
    r"joint_blocks\.0\.context_block\.attn\.qkv\.weight",
    needs="x_embedder.proj.weight t_embedder.mlp.0.weight t_embedder.mlp.2.weight",
    memory=(Memory(1.6),),
    columns_read="y_embedder.mlp.0 context_embedder",
    rows_read="final_layer.linear",
    namings=(Naming("diffusers SD3", "pos_embed.proj.weight transformer_blocks.0.attn.add_q_proj.weight", _sd3),),
)
SDXL = Family(
    "SDXL",
    r"label_emb\.0\.0\.weight",
    needs="input_blocks.0.0.weight time_embed.0.weight time_embed.2.weight",
    memory=(Memory(0.8),),
    columns_read="label_emb.0.0 transformer_blocks.0.attn2.to_k",
    namings=(Naming("diffusers UNet", "time_embedding.linear_1.weight up_blocks.0.resnets.0.conv1.weight", _unet),),
)
