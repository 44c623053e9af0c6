import pytest
import torch
from support import needs_host, save

needs_host()

import comfy.model_management
from host_support import ran_int8, run, sample, six_bit_layers, small, stock_model

from comfy_w6a8.nodes.definitions.loaders import W6A8CheckpointLoader, W6A8ModelLoader
from comfy_w6a8.nodes.definitions.quantizers import W6A8QuantizeModel, quantize_loaded
from comfy_w6a8.nodes.loading import fit
from comfy_w6a8.nodes.loading.conversions import options_from
from comfy_w6a8.ops import W6A8Error
from comfy_w6a8.ops.planning import card_fit, working_memory
from comfy_w6a8.ops.sizes import OutputSize
from testbed.families import FAMILIES
from testbed.random_models import clip_module, randomise
from testbed.released_shapes import source_of

pytestmark = pytest.mark.usefixtures("folders")


@pytest.fixture
def card(monkeypatch):
    """Gives the pack a card with room for so many bytes of the small Flux, at 1024x1024."""

    def with_room(weights):
        others = comfy.model_management.extra_reserved_memory() + card_fit.IN_USE
        memory = round(
            weights * (1 + card_fit.LORA_SHARE) + others + stock_model().model.memory_required([1, 16, 128, 128])
        )
        monkeypatch.setattr(fit, "card_memory", lambda device: memory)

    return with_room


# The testbed's Anima lacks the adapter by which a file is known as one.
REAL = [name for name, family in FAMILIES.items() if "real" in family.sizes and name != "anima"]


@pytest.mark.parametrize("name", [*REAL, "wan_22", "ltx_av"])
def test_the_command_lines_table_agrees_with_comfyui(name, monkeypatch):
    source = source_of(name, **({} if "real" in FAMILIES[name].sizes else {"num_layers": 1}))
    ours = working_memory.estimate(source)
    monkeypatch.delattr(working_memory, "estimate")  # so that the answer is ComfyUI's
    hosts = fit.need_of_file(source, None)
    flash = comfy.model_management.xformers_enabled() or comfy.model_management.pytorch_attention_flash_attention()
    assert ours.unfused == pytest.approx(hosts.unfused * (1 if flash else 0.02 / 0.15), rel=0.01)
    assert (ours.purpose, ours.fused_share) == (hosts.purpose, hosts.fused_share)


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_the_estimate_is_the_one_that_the_sampler_will_use(kind):
    dense, size = stock_model(kind), OutputSize(832, 480, 81 if kind == "wan" else 1)
    packed = run(W6A8QuantizeModel, model=dense)
    shape = [1, 16, 21, 60, 104] if kind == "wan" else [1, 16, 60, 104]
    for model in (dense, packed):
        need = fit.need_of(model.model, size)
        assert need.fused == pytest.approx(packed.model.memory_required(shape))
        assert need.unfused == pytest.approx(dense.model.memory_required(shape))
    assert (need.fused < need.unfused) == (kind == "wan")
    assert fit.size_of(dense.model, {"samples": torch.zeros(shape)}) == size


def test_a_loader_fits_the_card_and_a_larger_picture_leaves_less(folders, card):
    save(small("flux"), folders / "diffusion_models" / "flux.safetensors")
    card(3_300_000)
    fitted = W6A8ModelLoader.execute("flux.safetensors", budget="Auto")
    assert "room for 3.30 MB of weights" in fitted.ui["text"][1] and "a 1024x1024 picture" in fitted.ui["text"][1]
    assert "warnings" not in fitted.ui and len({layer.format for layer in six_bit_layers(fitted[0]).values()}) > 1
    sizes = fitted[0].get_attachment("w6a8_reports")[0].bytes
    assert 0.9 * 3_300_000 < sizes <= 3_300_000
    assert sample(fitted[0]).isfinite().all() and ran_int8(fitted[0])

    large = W6A8ModelLoader.execute("flux.safetensors", budget="auto", output_size="2048x2048")
    assert "Not even 4 bits fit" in large.ui["warnings"][0] and "13 W6A8" in large.ui["text"][0]


def test_a_loader_takes_a_size(folders):
    save(small("flux"), folders / "diffusion_models" / "flux.safetensors")
    result = W6A8ModelLoader.execute("flux.safetensors", budget="3.3MB", output_size="512x512")
    assert 3_000_000 < result[0].get_attachment("w6a8_reports")[0].bytes <= 3_300_000
    assert "Set budget to auto" in result.ui["warnings"][0]
    with pytest.raises(W6A8Error, match="Give a budget of at least"):
        W6A8ModelLoader.execute("flux.safetensors", budget="1MB")


def test_without_a_card_auto_says_so_and_gives_six_bits(folders, monkeypatch):
    monkeypatch.setattr(fit, "card_memory", lambda device: None)
    save(small("flux"), folders / "diffusion_models" / "flux.safetensors")
    shown = W6A8ModelLoader.execute("flux.safetensors", budget="auto").ui
    assert "no GPU" in shown["warnings"][0] and "13 W6A8" in shown["text"][0]


@pytest.mark.slow
@pytest.mark.skipif(comfy.memory_management.aimdo_enabled, reason="dynamic VRAM fills the missing T5-XXL with zeros")
def test_a_checkpoints_text_encoder_does_not_count(folders, card):
    parts = {
        "model.diffusion_model.": small("flux"),
        "text_encoders.clip_l.transformer.": randomise(clip_module(), torch.half),
    }
    save({p + k: v for p, state in parts.items() for k, v in state.items()}, folders / "checkpoints" / "a.safetensors")
    card(3_300_000)
    result = W6A8CheckpointLoader.execute("a.safetensors", budget="auto")
    assert "warnings" not in result.ui and all(f in result.ui["text"][0] for f in ("W4A8", "W6A8"))


def test_a_loaded_model_fits_the_card(card):
    card(3_300_000)
    options, (line,) = fit.for_loaded(dense := stock_model(), options_from(), "auto")
    assert "room for 3.30 MB" in line
    assert 0.9 * 3_300_000 < quantize_loaded(dense, options).get_attachment("w6a8_reports")[0].bytes <= 3_300_000


def test_the_quantize_node_takes_auto(card):
    card(3_300_000)
    shown = W6A8QuantizeModel.execute(model=stock_model(), budget="auto", output_size="1024 x 1024").ui
    assert "W4A8" in shown["text"][0] and "room for 3.30 MB" in shown["text"][1] and "warnings" not in shown
