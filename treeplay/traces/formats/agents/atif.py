"""The Agent Trajectory Interchange Format, which Harbor writes: an object of steps for each run."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from treeplay.traces import limits
from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.log_chain import AgentChain, join_children
from treeplay.traces.infer.logged import LoggedRequest, LogOpening
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "atif"

# The system's steps may come anywhere, where most chat templates refuse a system message.
_ROLES = {"system": "user", "user": "user", "agent": "assistant"}
_SUMMED = "a step sums several requests; record the agent with treeplay record"


def claims(row: Row) -> bool:
    return str(row.get("schema_version")).startswith("ATIF-") and "steps" in row.value


def opening(rows: Iterator[Row], file_name: str) -> LogOpening | None:
    run, folder = next(rows), PurePath(file_name).parent
    paths = [PurePath(file_name), *(folder / name for name in _files_named(run))]
    times_s = (step.time_s("timestamp") for step in run.required(run.objects, "steps"))
    keys = [os.path.normpath(path) for path in paths]
    return LogOpening(next(filter(None, times_s), 0.0), keys, run.label("session_id"))


def requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    runs = [run for rows in files for run in rows]
    named: set[str] = set()
    for run in runs:
        with suppress(Malformed):  # it is reported below
            named.update(PurePath(name).name for name in _files_named(run))
    others = {_file_of(run): run for run in runs if _file_of(run) in named}
    for number, run in enumerate(run for run in runs if _file_of(run) not in named):
        walk = _RunWalk(others, options)
        try:
            walk.add(run, walk.chain(run, SentBy(run.label("session_id"), f"run {number}")))
        except Malformed as error:
            yield error.skipped
        else:
            join_children(walk.log)
            yield from walk.problems
            yield from walk.log


class _RunWalk:
    """Reads a run, with its subagents and the files that continue it."""

    def __init__(self, others: dict[str, Row], options: ReadOptions) -> None:
        self.log: list[LoggedRequest] = []
        self.problems: list[Skipped] = []
        self._others, self._options = others, options
        self._inline: dict[str, AgentChain] = {}  # subagents among their parent's steps
        self._by_prompt: dict[object, LoggedRequest] = {}

    def chain(self, run: Row, sender: SentBy) -> AgentChain:
        agent = run.inner("agent") or run
        kind = f"{agent.get('name')} {agent.get('version')}"
        return AgentChain(sender, kind, self._options)

    def add(self, run: Row, chain: AgentChain) -> None:
        embedded = {
            each.label("trajectory_id"): each for each in run.objects("subagent_trajectories") or ()
        }
        for step in run.required(run.objects, "steps"):
            self._add_step(run, step, chain)
            for ref in _refs(step):
                child = embedded.pop(ref.label("trajectory_id"), None)
                if child := child or self._take_file(ref, "trajectory_path"):
                    self._add_child(child, chain)
        for child in embedded.values():
            self._add_child(child, chain)
        name = "continued_trajectory_ref"
        if run.get(name) and (rest := self._take_file(run, name)):
            chain.compact()
            self.add(rest, chain)

    def _take_file(self, holder: Row, name: str) -> Row | None:
        run = self._others.pop(PurePath(holder.label(name) or "").name, None)
        if run is None:
            problem = f"{name} names a trajectory that is absent; name the folder that holds both"
            self.problems.append(Skipped(holder.origin, "no_log", problem))
        return run

    def _add_child(self, run: Row, parent: AgentChain) -> None:
        name = f"{parent.sender.agent}/{len(self.log)}"
        if name.count("/") > limits.SUBAGENT_DEPTH:
            problem = f"subagents nest over {limits.SUBAGENT_DEPTH} levels deep; flatten them"
            raise Malformed(run.origin, problem)
        chain = self.chain(run, SentBy(None, name, parent.sender.agent))
        if any(step.get("is_copied_context") for step in run.objects("steps") or ()):
            chain.last = parent.last
            chain.compact()  # it may have copied only a part of the history
        self.add(run, chain)

    def _add_step(self, run: Row, step: Row, chain: AgentChain) -> None:
        extra = step.inner("extra") or Row({}, step.origin)
        is_unnamed = bool(extra.get("is_sidechain")) and not extra.get("agent_id")
        if extra.get("is_sidechain"):
            parent = chain.sender.agent
            name = f"{parent}/{extra.label('agent_id')} inline"
            chain = self.chain(run, SentBy(None, name, parent))
            chain = chain if is_unnamed else self._inline.setdefault(name, chain)
        if (change := extra.inner("context_management")) and change.get("boundary") == "replace":
            chain.compact()
        said, usage = _message(step), _usage(step)
        calls = step.count("llm_call_count")
        if calls and calls > 1:
            raise Malformed(step.origin, _SUMMED)
        # Harbor once made a step of each block of Claude Code's replies, with or without counts.
        is_block = calls is None and "is_sidechain" in extra.value
        prompt = chain.sender.agent, usage.prompt, usage.cached
        if step.get("source") != "agent" or step.get("is_copied_context") or calls == 0:
            chain.add(said)
        elif is_block and (not usage.prompt or prompt in self._by_prompt):
            if (whole := self._by_prompt.get(prompt)) and usage.output:
                whole.usage = max(whole.usage, usage, key=lambda each: each.output or 0)
            chain.add(said)
        else:
            # A step has one time, so as in any log with no durations, the whole gap is a pause.
            model = step.get("model_name") or (run.inner("agent") or run).get("model_name")
            logged = chain.request(step.origin, usage, model, said, step.time_s("timestamp"))
            logged.is_of_own_log = not is_unnamed  # if not, its counts must tell whom it follows
            self._by_prompt[prompt] = logged
            self.log.append(logged)
        for result in (result for result in _results(step) if result.get("content")):
            call = result.label("source_call_id")
            told = {"role": "tool", "tool_call_id": call} if call else {"role": "user"}
            chain.add(told | {"content": result.get("content")})


def _usage(step: Row) -> TokenCounts:
    metrics = step.inner("metrics") or Row({}, step.origin)
    usage, extra = usage_of(metrics), metrics.inner("extra") or metrics
    written = extra.count("cache_creation_input_tokens") or 0
    if usage.prompt and usage.prompt < (usage.cached or 0) + written:  # Harbor once left it out
        return TokenCounts(usage.prompt + written, usage.output, usage.cached)
    return usage


def _message(step: Row) -> JsonObject:
    calls = [
        {
            "id": call.get("tool_call_id"),
            "name": call.get("function_name"),
            "arguments": call.get("arguments"),
        }
        for call in step.objects("tool_calls") or ()
    ]
    role = _ROLES.get(step.required(step.text, "source"))
    if role is None:
        raise step.wrong("source", f"one of {', '.join(_ROLES)}")
    more = {"tool_calls": calls, "reasoning_content": step.get("reasoning_content")}
    message = {"role": role, "content": step.get("message") or ""}
    return message | {name: value for name, value in more.items() if value}


def _results(step: Row) -> list[Row]:
    observation = step.inner("observation")
    return (observation.objects("results") if observation else None) or []


def _refs(step: Row) -> list[Row]:
    return [ref for each in _results(step) for ref in each.objects("subagent_trajectory_ref") or ()]


def _files_named(run: Row) -> list[str]:
    refs = [ref for step in run.objects("steps") or () for ref in _refs(step)]
    names = [run.label("continued_trajectory_ref"), *(r.label("trajectory_path") for r in refs)]
    return list(filter(None, names))


def _file_of(run: Row) -> str:
    return PurePath(run.origin.rpartition(":")[0]).name
