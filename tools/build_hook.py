"""Compiles the loops over bytes when a wheel is built. Without a C compiler the wheel still works, more slowly."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "engine/rsqldb_engine/native"
LIBRARY = f"{FOLDER}/libnative.so"


class NativeHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        compiler = shlex.split(os.environ.get("CC", "cc"))
        # A running process may have the old library mapped, so the new one takes its name and leaves its bytes.
        draft = Path(self.root, f"{LIBRARY}.{os.getpid()}")
        sources = sorted(Path(self.root, FOLDER).glob("*.c"))
        try:
            subprocess.run([*compiler, "-O2", "-shared", "-fPIC", "-o", draft, *sources], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Nothing was compiled, so JSON will be read and written more slowly: {error}")
            Path(self.root, LIBRARY).unlink(missing_ok=True)
            return
        draft.replace(Path(self.root, LIBRARY))
        if version != "editable":
            build_data["artifacts"].append(LIBRARY)
            build_data["pure_python"] = False
            build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
