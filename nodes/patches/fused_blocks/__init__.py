"""Transformer blocks whose norms, modulation, activations, gates and RoPE run inside the pack's kernels.

A family is a short file of functions, made of `pieces`, and a row of `families.FUSED`. `guard` decides
at each call whether such a function or ComfyUI's own block runs.
"""
