"""From the options of `plan` to a plan and its files."""

from collections.abc import Callable
from pathlib import Path

from treeplay.errors import InputError
from treeplay.experiments.plan.assumptions import AS_SGLANG, WINDOW_REQUESTS, WINDOW_S
from treeplay.experiments.plan.planner import HostTier, Planner
from treeplay.experiments.plan.speeds import speeds_like
from treeplay.option import Given, build
from treeplay.replay.schedule.phases import NO_WARMUP_TIMEOUT_S
from treeplay.reports.html.plan import plan_page
from treeplay.settings import Settings
from treeplay.sim.settings import EngineSettings, Speed, check_engine
from treeplay.store.folder import replace_file, to_json
from treeplay.store.plan import Plan

_FILES = ("plan.json", "plan.html")


def make_plan(given: Given, note: Callable[[str], None]) -> Plan:
    given = AS_SGLANG | given
    if given["like"]:
        given = speeds_like(given["like"]) | given
    sizes, out = given["max_total_tokens"], given["out"]
    unsized = {"max_total_tokens": min(sizes or [given["page_size"]]), "hicache_ratio": 2}
    engine, speed = build(EngineSettings, given | unsized), build(Speed, given)
    check_engine(engine, speed)
    if out and any((out / name).exists() for name in _FILES):
        raise InputError(f"{out} already holds a plan; choose another --out")
    hosts = [HostTier(tokens=tokens) for tokens in given["host_tokens"] or ()]
    hosts = list(dict.fromkeys(hosts or map(HostTier, given["hicache_ratio"])))
    planner = Planner(_settings(given), engine, speed, given["template_tokens"])
    return planner.plan(sorted(set(given["conc"])), sizes, hosts, note)


def save_plan(plan: Plan, out: Path) -> Path:
    """Gives the page."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        for name, content in zip(_FILES, (to_json(plan), plan_page(plan)), strict=True):
            replace_file(out / name, content)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror}; change --out") from None
    return out / _FILES[-1]


def _settings(given: Given) -> Settings:
    fixed = {"conc": Settings.conc, "warmup_timeout": NO_WARMUP_TIMEOUT_S}
    if not (given["once"] or given["duration"]):
        given = given | {"duration": WINDOW_S, "requests": WINDOW_REQUESTS}
    return build(Settings, given | fixed | ({"routing_header": ()} if given["no_affinity"] else {}))
