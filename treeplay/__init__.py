"""treeplay is a load generator for LLM servers. Only the names exported here are public.

run = treeplay.run(trace="agentic.jsonl", conc=128, out="runs/tonight")
run.result.ttft_ms.p90
treeplay.compare(treeplay.open_run("runs/yesterday"), run).verdict
"""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "AbTest",
    "Bisection",
    "Comparison",
    "History",
    "InputError",
    "KernelComparison",
    "Result",
    "Run",
    "Sweep",
    "Tuning",
    "ab",
    "ab_async",
    "bisect",
    "bisect_async",
    "calibrate",
    "calibrate_async",
    "compare",
    "history",
    "kernels",
    "open_experiment",
    "open_run",
    "open_sweep",
    "run",
    "run_async",
    "sweep",
    "sweep_async",
    "tune",
    "tune_async",
]

if TYPE_CHECKING:
    from treeplay.api import *
else:
    # The API is imported on first use, so that workers and --help start quickly.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'treeplay' has no attribute {name!r}")
        return getattr(import_module("treeplay.api"), name)

    def __dir__():
        return [*__all__, "__version__"]
