"""Keeps a user's target.py, or any like-named file or folder, from hiding our packages."""

import sys
import warnings
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def claim(*names: str) -> bool:
    """Imports each of our packages whose name leads somewhere else. Returns whether any did."""
    hidden = False
    for name in names:
        own = ROOT / name / "__init__.py"
        if loaded := sys.modules.get(name):
            other = getattr(loaded, "__file__", None)
        else:
            other = found.origin if (found := find_spec(name)) else None
        if other and Path(other).resolve() == own.resolve():
            continue
        if other:  # a folder with no __init__.py has no file, and is no module of the user's
            clash = f"{other} has the name of spec's own package `{name}`"
            if loaded:
                raise ImportError(f"{clash}, and is already imported. Rename it.")
            warnings.warn(f"{clash}, so `import {name}` will not find it. Rename it if you need that.", stacklevel=2)
        spec = spec_from_file_location(name, own)
        assert spec and spec.loader
        spec.loader.exec_module(module := module_from_spec(spec))
        sys.modules[name], hidden = module, True
    return hidden
