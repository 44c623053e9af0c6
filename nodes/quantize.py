"""`python -m nodes.quantize`: convert models to W6A8 without ComfyUI. `cli.main` does the work."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path


def main(argv: list[str] | None = None) -> int:
    package = (__package__ or "").rpartition(".")[0]
    if not package:
        # Run from the checkout or by path, the pack's root is not a package yet.
        package, root = "comfy_w6a8", Path(__file__).resolve().parent.parent
        # On the path, its folders would hide other packages: transformers imports one called `kernels`.
        sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() not in (root, root / "nodes")]
        spec = importlib.util.spec_from_file_location(package, root / "__init__.py")
        assert spec and spec.loader
        sys.modules[package] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])
    return importlib.import_module(f"{package}.nodes.cli.main").main(argv)


if __name__ == "__main__":
    sys.exit(main())
