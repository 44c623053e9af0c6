"""Packed weights and low-rank changes as tensors."""
