"""Run what the flags ask for: one point, a sweep, a ramp or a search."""

import contextlib
import itertools
import os
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from treeplay.cli import resume, screen
from treeplay.cli.assemble import show_sweep, write_sweep
from treeplay.cli.live import PlainView, choose_view
from treeplay.cli.options import Given, settings_for
from treeplay.cli.outputs import show_result, write_outputs
from treeplay.cli.points import Load, Runner
from treeplay.errors import InputError
from treeplay.experiments.strategies import search
from treeplay.experiments.strategies.ramp import why_stop
from treeplay.metrics.collection import Point, load_point, load_points, run_folders
from treeplay.metrics.sweep import SWEEP, SWEEP_CSV, Plan, row_of
from treeplay.replay.replayer import Replayer
from treeplay.reports.terminal.sweep import point_line
from treeplay.servers.target import simulator
from treeplay.store.folder import MANIFEST, REPORT, RESULT, RunFolder, check_unused, read_json


def run_loads(given: Given) -> int:
    out = Path(given["out"]).expanduser() if "out" in given else _new_folder()
    loads = _named_loads(given)
    is_sweep = len(loads) > 1 or given.get("search") or (out / SWEEP).exists()
    _check_out(out, bool(is_sweep), given.get("resume", False))
    first = next(iter(loads.values()))
    with contextlib.ExitStack() as stack:
        view = stack.enter_context(contextlib.closing(choose_view()))
        replayer = Replayer(settings_for(given, *first, True), view)
        if given.get("resume"):
            _refuse_changes(Runner(replayer, given), out, None if is_sweep else first)
        if given.get("sim"):
            given = given | {"url": [stack.enter_context(simulator(given.get("sim_args", "")))]}
        runner = Runner(replayer, given)
        if is_sweep:
            plan = _plan(given, loads)
            try:
                _run_sweep(runner, plan, loads, out, view)
            finally:
                stack.close()
                if any(run_folders(out)):
                    summary = write_sweep(out, load_points(out), plan)
                    code = show_sweep(summary, out, given.get("json", False))
                else:
                    _leave_no_trace(out)
            return runner.exit_code() or code
        result = write_outputs(RunFolder(out)) if _is_done(out) else runner.run(first, out)
    show_result(result, RunFolder(out), given.get("json", False))
    return runner.exit_code() or int(not result["valid"])


def _run_sweep(
    runner: Runner, plan: Plan, loads: dict[str, Load], out: Path, view: PlainView
) -> None:
    done: list[Point] = []
    for name, load in _searched(plan, done) if plan["kind"] == "search" else loads.items():
        if not _is_done(out / name):
            write_sweep(out, done, plan)  # a sweep that is killed can then be resumed
            screen.note(f"point {len(done) + 1}: {name}")
            runner.run(load, out / name, f"-{name}")
            view.close()
        done.append(point := load_point(out / name))
        screen.note(point_line(row_of(point, out)))
        if runner.exit_code() or (plan["kind"] == "ramp" and why_stop(point)):
            return


def _searched(plan: Plan, done: list[Point]) -> Iterator[tuple[str, Load]]:
    """`done` grows as the points are run."""
    while conc := search.next_conc(plan["low"], plan["high"], search.verdicts(done)):
        yield f"conc-{conc}", (conc, None)
        if done[-1].failure:
            return


def _named_loads(given: Given) -> dict[str, Load]:
    """By the name of each one's folder. A load that is listed again is run again."""
    loads = list(itertools.product(given.get("conc", [None]), given.get("rate", [None])))
    named, repeats = {}, Counter[str]()
    for conc, rate in sorted(set(loads)) if given.get("ramp") else loads:
        name = "_".join(filter(None, (rate and f"rate-{rate:g}", conc and f"conc-{conc}")))
        repeats[name] += 1
        named[name + (f"_{repeats[name]}" if repeats[name] > 1 else "")] = (conc, rate)
    return named


def _plan(given: Given, loads: dict[str, Load]) -> Plan:
    if given.get("search"):
        concs = given["conc"]
        return {"kind": "search", "low": min(concs) if concs[1:] else 1, "high": max(concs)}
    if given.get("ramp"):
        return {"kind": "ramp", "by": "rate" if given.get("rate", [])[1:] else "conc"}
    return {"kind": "sweep", "points": list(loads)}


def _is_done(folder: Path) -> bool:
    has_run = (folder / RESULT).exists() or (folder / MANIFEST).exists()
    result = load_point(folder).result if has_run else None
    return bool(result and result["status"] == "complete")


def _refuse_changes(runner: Runner, out: Path, only_load: Load | None) -> None:
    for folder in run_folders(out):
        old = read_json(folder / (MANIFEST if (folder / MANIFEST).exists() else RESULT))
        load = only_load or (old["settings"]["conc"], old["settings"]["rate"])
        if changes := resume.changes(old, runner.settings(load), runner.replayer):
            raise InputError(
                f"cannot resume {folder}: {'; '.join(changes)}. "
                "Give the earlier settings, or another --out"
            )


def _check_out(out: Path, is_sweep: bool, is_resumed: bool) -> None:
    try:
        nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}; change --out") from None
    holds_sweep = (out / SWEEP).exists()
    if is_resumed and (holds_sweep or (not is_sweep and (out / MANIFEST).exists())):
        return
    check_unused(out)
    if holds_sweep or (is_sweep and ((out / SWEEP_CSV).exists() or any(run_folders(out)))):
        remedy = "add --resume, or choose another --out" if holds_sweep else "choose another --out"
        raise InputError(f"{out} already holds runs; {remedy}")


def _leave_no_trace(out: Path) -> None:
    """Of a sweep that never began, so that the same command can be given again."""
    with contextlib.suppress(OSError):
        for name in (SWEEP, SWEEP_CSV, REPORT):
            (out / name).unlink(missing_ok=True)
        out.rmdir()


def _new_folder() -> Path:
    """With a random end, as two runs may start in one second."""
    return Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}")
