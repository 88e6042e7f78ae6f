"""Compiles every kernel into the cache, so that no job waits for one: `python -m rsqldb_engine.kernels`."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from rsqldb_engine.kernels.jit import Kernel

for package in ("rsqldb_engine", "rsqldb"):
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None
    root = Path(spec.origin).parent
    for path in sorted(root.rglob("*.py")):
        if "\n@kernel\n" in path.read_text(encoding="utf-8"):
            module = import_module(".".join((package, *path.relative_to(root).with_suffix("").parts)))
            for member in vars(module).values():
                if isinstance(member, Kernel):
                    member.load()
