"""Transformer blocks whose norms, modulation, activations, gates and RoPE run inside the pack's kernels.

`blocks` gives each call to a hand-written form where `guard` allows that, and otherwise to `tracing`. A hand-written
form is a short file of functions, made of `pieces`, and a row of `families.FUSED`.
"""
