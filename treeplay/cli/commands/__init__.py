"""Each command is a module of this package, which `cli/main.py` imports only when it is used.

A command imports its heavy dependencies only after it has parsed its flags, so that `--help` and a
mistyped flag are answered quickly.
"""

DEFAULT_COMMAND = "run"  # the module that plain `treeplay` uses; it cannot be typed as a command
COMMANDS = {
    "calibrate": "time the server's decode steps at fixed batch sizes, and its prefill",
    "ab": "launch two builds alternately, and test whether the second is worse",
    "bisect": "find the first bad build in an ordered list",
    "tune": "find the server flags and concurrency with the most tok/s within an SLO",
    "report": "rebuild the result and report of a run, or of a folder of runs",
    "compare": "test whether a run regressed against a baseline, and name the cause",
    "history": "find regressions and drifts in a folder of nightly runs",
    "kernels": "show which GPU kernels changed between two runs or two torch profiles",
    "export": "write a run as the files that InferenceX reads",
    "profile": "run from the AgentX harness's command line, for InferenceX",
    "inspect": "check traces and describe them",
    "record": "record what agents send to a server as traces, through a proxy",
    "convert": "write traces of any format as Weka JSONL, without their text",
    "synth": "generate traces, from parameters or fitted to a trace set",
    "plan": "predict the prefix hit rate and speed by cache size and concurrency",
    "sim": "serve a simulated SGLang, with no model or GPU",
}
