"""Made-up kernels, for tests of the choice among them."""

import torch
from support import DEVICE

from comfy_w6a8.kernels import dispatch, eager
from comfy_w6a8.kernels.backend import Kernel
from comfy_w6a8.kernels.types import DispatchKey

KEY = DispatchKey(DEVICE, torch.bfloat16)
REFERENCE = eager.linear


def as_kernel(run, **declared):
    return Kernel(lambda call: run, **declared)


def forget_choices():
    dispatch.route.cache_clear()
    dispatch._provider.cache_clear()
    dispatch._thread.choices.clear()
