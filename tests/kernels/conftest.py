import sys
import types

import pytest
from dispatch_support import as_kernel, forget_choices

from comfy_w6a8.kernels import dispatch
from comfy_w6a8.kernels.backend import Backend, Kernel


@pytest.fixture
def fresh_choices(unforced):
    forget_choices()
    yield
    forget_choices()


@pytest.fixture
def backends(monkeypatch, tmp_path):
    """Replaces the table with `name=kernel` pairs, and eager last. None is a backend that does not import."""
    monkeypatch.setenv("COMFY_W6A8_CACHE", str(tmp_path / "cache"))

    def install(**table):
        for name, kernel in table.items():
            declared = kernel if isinstance(kernel, Kernel) else as_kernel(kernel)
            module = types.SimpleNamespace(BACKEND=Backend(lambda key: "1", lambda key, n=name, k=declared: {n: k}, {}))
            monkeypatch.setitem(sys.modules, f"comfy_w6a8.kernels.{name}", kernel and module)
        monkeypatch.setattr(dispatch, "BACKENDS", (*table, "eager"))

    return install
