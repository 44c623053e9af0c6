"""Benchmarks, run from the checkout as `python -m benchmarks.NAME`."""

import testbed  # noqa: F401  (makes the checkout importable as comfy_w6a8)
