"""Read the Agent Trajectory Interchange Format (ATIF), which Harbor writes.

A run is one object with a list of steps. Each agent step that is not copied context is a request. A
subagent is embedded in the run, kept in a file that a step names, or marked `is_sidechain` among
its parent's steps. A step has only one timestamp, so the whole gap between two steps is a pause. A
run with a step that sums several requests is malformed.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

from treeplay.traces import limits
from treeplay.traces.chat.senders import Sender
from treeplay.traces.chat.usage import TokenCounts, usage_of
from treeplay.traces.infer.logs.agent_chain import AgentChain, join_children
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader
from treeplay.traces.model import JsonObject, Skipped
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "atif"

# A system step may come mid-conversation, where most chat templates reject a system message.
_ROLES = {"system": "user", "user": "user", "agent": "assistant"}


def claims(row: Row) -> bool:
    return str(row.get("schema_version")).startswith("ATIF-") and "steps" in row.value


def read_opening(rows: Iterator[Row], file_name: str) -> LogHeader | None:
    run = next(rows)
    folder = PurePath(file_name).parent
    paths = [PurePath(file_name), *(folder / name for name in _referenced_files(run))]
    times_s = (step.time_s("timestamp") for step in run.required(run.objects, "steps"))
    keys = [os.path.normpath(path) for path in paths]
    return LogHeader(next(filter(None, times_s), 0.0), keys, run.identifier("session_id"))


def read_requests(
    files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
) -> Iterator[LoggedRequest | Skipped]:
    runs = [run for rows in files for run in rows]
    referenced: set[str] = set()
    for run in runs:
        with suppress(Malformed):  # the loop below reports the run
            referenced.update(PurePath(name).name for name in _referenced_files(run))
    referenced_runs = {_file_name_of(run): run for run in runs if _file_name_of(run) in referenced}
    for number, run in enumerate(run for run in runs if _file_name_of(run) not in referenced):
        reader = _RunReader(referenced_runs, options)
        try:
            reader.add(
                run, reader.new_chain(run, Sender(run.identifier("session_id"), f"run {number}"))
            )
        except Malformed as error:
            yield error.skipped
        else:
            join_children(reader.log)
            yield from reader.problems
            yield from reader.log


class _RunReader:
    """This class reads one run, with its subagents and the files that continue it."""

    def __init__(self, referenced_runs: dict[str, Row], options: ReadOptions) -> None:
        self.log: list[LoggedRequest] = []
        self.problems: list[Skipped] = []
        self._referenced_runs = referenced_runs  # by file name
        self._options = options
        self._inline_chains: dict[str, AgentChain] = {}  # subagents among their parent's steps
        self._by_prompt: dict[object, LoggedRequest] = {}  # by agent, prompt and cached tokens

    def new_chain(self, run: Row, sender: Sender) -> AgentChain:
        agent = run.inner("agent") or run
        kind = f"{agent.get('name')} {agent.get('version')}"
        return AgentChain(sender, kind, self._options)

    def add(self, run: Row, chain: AgentChain) -> None:
        embedded = {
            trajectory.identifier("trajectory_id"): trajectory
            for trajectory in run.objects("subagent_trajectories") or ()
        }
        for step in run.required(run.objects, "steps"):
            self._add_step(run, step, chain)
            for ref in _subagent_refs(step):
                child = embedded.pop(ref.identifier("trajectory_id"), None)
                child = child or self._pop_referenced_run(ref, "trajectory_path")
                if child:
                    self._add_child(child, chain)
        for child in embedded.values():
            self._add_child(child, chain)
        field = "continued_trajectory_ref"
        if run.get(field) and (continuation := self._pop_referenced_run(run, field)):
            chain.compact()
            self.add(continuation, chain)

    def _pop_referenced_run(self, holder: Row, name: str) -> Row | None:
        run = self._referenced_runs.pop(PurePath(holder.identifier(name) or "").name, None)
        if run is None:
            problem = f"{name} names a missing trajectory; pass the folder that holds both files"
            self.problems.append(Skipped(holder.origin, "no_log", problem))
        return run

    def _add_child(self, run: Row, parent: AgentChain) -> None:
        name = f"{parent.sender.agent}/{len(self.log)}"
        if name.count("/") > limits.SUBAGENT_DEPTH:
            problem = f"subagents nest over {limits.SUBAGENT_DEPTH} levels deep"
            raise Malformed(run.origin, problem, "flatten them")
        chain = self.new_chain(run, Sender(None, name, parent.sender.agent))
        if any(step.get("is_copied_context") for step in run.objects("steps") or ()):
            chain.last = parent.last
            chain.compact()  # the subagent may have copied only a part of the history
        self.add(run, chain)

    def _add_step(self, run: Row, step: Row, chain: AgentChain) -> None:
        extra = step.inner("extra") or Row({}, step.origin)
        is_unnamed = bool(extra.get("is_sidechain")) and not extra.get("agent_id")
        if extra.get("is_sidechain"):
            parent = chain.sender.agent
            name = f"{parent}/{extra.identifier('agent_id')} inline"
            chain = self.new_chain(run, Sender(None, name, parent))
            if not is_unnamed:
                chain = self._inline_chains.setdefault(name, chain)
        if (change := extra.inner("context_management")) and change.get("boundary") == "replace":
            chain.compact()
        message = _message(step)
        usage = _usage(step)
        call_count = step.count("llm_call_count")
        if call_count and call_count > 1:
            remedy = "record the agent with treeplay record"
            raise Malformed(step.origin, "a step sums several requests", remedy)
        # Early versions of Harbor write a step for each content block of a Claude Code reply.
        is_content_block = call_count is None and "is_sidechain" in extra.value
        prompt_key = chain.sender.agent, usage.prompt, usage.cached
        if step.get("source") != "agent" or step.get("is_copied_context") or call_count == 0:
            chain.add(message)
        elif is_content_block and (not usage.prompt or prompt_key in self._by_prompt):
            if (earlier := self._by_prompt.get(prompt_key)) and usage.output:
                earlier.usage = max(earlier.usage, usage, key=lambda counts: counts.output or 0)
            chain.add(message)
        else:
            model = step.get("model_name") or (run.inner("agent") or run).get("model_name")
            logged = chain.request(step.origin, usage, model, message, step.time_s("timestamp"))
            # The request of an unnamed subagent has to be linked by its token counts.
            logged.is_from_agent_log = not is_unnamed
            self._by_prompt[prompt_key] = logged
            self.log.append(logged)
        for result in _results(step):
            content = result.get("content")
            if not content:
                continue
            if call_id := result.identifier("source_call_id"):
                chain.add({"role": "tool", "tool_call_id": call_id, "content": content})
            else:
                chain.add({"role": "user", "content": content})


def _usage(step: Row) -> TokenCounts:
    metrics = step.inner("metrics") or Row({}, step.origin)
    usage = usage_of(metrics)
    extra = metrics.inner("extra") or metrics
    written = extra.count("cache_creation_input_tokens") or 0
    # Early versions of Harbor leave the cache writes out of the prompt count.
    if usage.prompt and usage.prompt < (usage.cached or 0) + written:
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
        raise step.value_error("source", f"one of {', '.join(_ROLES)}")
    optional = {"tool_calls": calls, "reasoning_content": step.get("reasoning_content")}
    message = {"role": role, "content": step.get("message") or ""}
    return message | {name: value for name, value in optional.items() if value}


def _results(step: Row) -> list[Row]:
    observation = step.inner("observation")
    return (observation.objects("results") if observation else None) or []


def _subagent_refs(step: Row) -> list[Row]:
    return [
        ref for result in _results(step) for ref in result.objects("subagent_trajectory_ref") or ()
    ]


def _referenced_files(run: Row) -> list[str]:
    refs = [ref for step in run.objects("steps") or () for ref in _subagent_refs(step)]
    names = [
        run.identifier("continued_trajectory_ref"),
        *(r.identifier("trajectory_path") for r in refs),
    ]
    return list(filter(None, names))


def _file_name_of(run: Row) -> str:
    return PurePath(run.origin.rpartition(":")[0]).name
