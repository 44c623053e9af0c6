// The loaders that can be swapped, and how their inputs correspond to those of the pack's.
//   inputs: the loader's widgets in their order, each with the pack's name for it, or null where the pack has none
//   fixed:  values that the pack's loader needs besides

export const NONE = "(none)";
export const GGUF_PACK = "ComfyUI-GGUF";

const MODEL = "W6A8ModelLoader";
const ENCODER = "W6A8TextEncoderLoader";
const ONE = { clip_name: "clip_name", type: "type" };
const TWO_FILES = { clip_name1: "clip_name", clip_name2: "clip_name2" };
const TWO = { ...TWO_FILES, type: "type" };
const THREE = { ...TWO_FILES, clip_name3: "clip_name3" };
const FOUR = { ...THREE, clip_name4: "clip_name4" };
const SDXL = { sdxl: "stable_diffusion" }; // the pack's name for a `type` of the loaders of two files

const STOCK = [
  { type: "UNETLoader", ours: MODEL, inputs: { unet_name: "unet_name", weight_dtype: null } },
  { type: "CheckpointLoaderSimple", ours: "W6A8CheckpointLoader", inputs: { ckpt_name: "ckpt_name" } },
  { type: "CLIPLoader", ours: ENCODER, inputs: { ...ONE, device: null } },
  { type: "DualCLIPLoader", ours: ENCODER, inputs: { ...TWO, device: null }, types: SDXL },
  { type: "TripleCLIPLoader", ours: ENCODER, inputs: THREE, fixed: { type: "sd3" } },
  { type: "QuadrupleCLIPLoader", ours: ENCODER, inputs: FOUR, fixed: { type: "hidream" } },
  {
    type: "LTXAVTextEncoderLoader",
    ours: ENCODER,
    inputs: { text_encoder: "clip_name", ckpt_name: "ckpt_name", device: null },
    fixed: { type: "ltxv" },
  },
  // Few VAEs gain from the pack, so this one is only swapped back.
  { type: "VAELoader", ours: "W6A8VAELoader", inputs: { vae_name: "vae_name" }, isOneWay: true },
];

const GGUF = [
  { type: "UnetLoaderGGUF", ours: MODEL, inputs: { unet_name: "unet_name" } },
  {
    type: "UnetLoaderGGUFAdvanced",
    ours: MODEL,
    inputs: { unet_name: "unet_name", dequant_dtype: null, patch_dtype: null, patch_on_device: null },
  },
  { type: "CLIPLoaderGGUF", ours: ENCODER, inputs: ONE },
  { type: "DualCLIPLoaderGGUF", ours: ENCODER, inputs: TWO, types: SDXL },
  { type: "TripleCLIPLoaderGGUF", ours: ENCODER, inputs: THREE, fixed: { type: "sd3" } },
  { type: "QuadrupleCLIPLoaderGGUF", ours: ENCODER, inputs: FOUR, fixed: { type: "hidream" } },
];

export const KINDS = [...STOCK, ...GGUF.map((kind) => ({ ...kind, isGguf: true }))];

// The pack's inputs that name a file, in the stock loaders' order, and its folder.
export const FILE_INPUTS = {
  unet_name: "diffusion_models",
  vae_name: "vae",
  clip_name: "text_encoders",
  clip_name2: "text_encoders",
  clip_name3: "text_encoders",
  clip_name4: "text_encoders",
  ckpt_name: "checkpoints",
};
