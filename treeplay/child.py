"""Start one of treeplay's own modules in a new process."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def start_module(module: str, *args: str, **popen_options: Any) -> "subprocess.Popen[bytes]":
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    # -P keeps the working directory off the child's path, where a user's own files could shadow
    # the modules that the child imports.
    return subprocess.Popen([sys.executable, "-P", "-m", module, *args], env=env, **popen_options)
