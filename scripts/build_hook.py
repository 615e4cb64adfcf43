"""Adds the C kernels to a wheel. Where they cannot be compiled, the wheel is pure Python and still works."""

import runpy
import subprocess
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CompileKernels(BuildHookInterface):
    def initialize(self, version, build_data):
        build = runpy.run_path(str(Path(self.root, "speech_datamodule/native/build.py")))
        try:
            library = build["compile_library"]()
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"The C kernels were not compiled ({error}). The package works, but more slowly.")
            return
        build_data["artifacts"].append(f"speech_datamodule/native/{library.name}")
        build_data["pure_python"] = False
        # The library is loaded with ctypes, so one wheel serves every version of Python.
        build_data["tag"] = f"py3-none-{build['platform_tag']()}"
