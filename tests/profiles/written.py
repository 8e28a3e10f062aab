"""Write small torch profiles whose times are known."""

import gzip
import json

ATTENTION, MATMUL, ALL_REDUCE = "flash_fwd_kernel", "nvjet_tst_64x8", "ncclDevKernel_AllReduce_Sum"
DECODE = "step[DECODE bs=4]"


def event(category, name, ts, dur, correlation=None, pid=0):
    args = {} if correlation is None else {"args": {"correlation": correlation}}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "ts": ts, "dur": dur} | args


def events_of(steps, idle_us=0, lag_us=0):
    """Each step is a mark and its (kernel, µs), which run in turn, `lag_us` behind the host."""
    events, now = [], 1000
    for mark, kernels in steps:
        if mark:
            events.append(event("user_annotation", mark, now, 1))
        for name, us in kernels:
            correlation = len(events)
            events.append(event("cuda_runtime", "cudaLaunchKernel", now, 1, correlation))
            events.append(event("kernel", name, now + lag_us, us, correlation))
            now += us
        now += idle_us
    return events


def write(path, events):
    path.parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"schemaVersion": 1, "traceEvents": events}).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


def write_ranks(folder, work_us, transfer_us=50):
    """Write ranks that meet in an all-reduce after each layer. `work_us` is [rank][layer]."""
    slowest_us = [max(layer) for layer in zip(*work_us, strict=True)]
    for rank, own_us in enumerate(work_us):
        kernels = []
        for us, longest_us in zip(own_us, slowest_us, strict=True):
            kernels += [("fused_moe_kernel", us), (ALL_REDUCE, longest_us - us + transfer_us)]
        write(folder / f"id-TP-{rank}.trace.json.gz", events_of([(DECODE, kernels)] * 4))
    return folder
