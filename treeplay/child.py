"""Start one of our own modules in a new process."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def start_module(module: str, *args: str, **options: Any) -> "subprocess.Popen[bytes]":
    # -P keeps the user's folder, with its own metrics.py or traces/, off the child's path.
    paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH", "")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    return subprocess.Popen([sys.executable, "-P", "-m", module, *args], env=env, **options)
