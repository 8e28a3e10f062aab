"""A folder of agents' own logs. Only the first lines of each file are read before the first tree.

Files that belong together, as subagents, forks and resumed sessions do, are read together.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Protocol

import orjson
from msgspec import Struct

from treeplay.errors import InputError
from treeplay.traces.formats import detect
from treeplay.traces.formats.agents import (
    atif,
    claude_code,
    claude_stream,
    codex,
    gemini_cli,
    opencode,
    qwen_code,
)
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest, LogOpening, damaged_line
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.decode import decode_rows
from treeplay.traces.read.files import CHUNK_BYTES, File
from treeplay.traces.read.rows import Malformed, ReadOptions, Row


class AgentLog(Protocol):
    """A module of this package."""

    NAME: str

    def claims(self, row: Row) -> bool: ...

    def opening(self, rows: Iterator[Row], file_name: str) -> LogOpening | None:
        """Return None for a log with no conversation. `rows` starts with the claimed row."""

    def requests(
        self, files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
    ) -> Iterator[LoggedRequest | Skipped]:
        """Of files that belong together. `seen` is for what earlier files already held."""


# Those that retell a session come after the logs that tell more of it.
AGENTS: list[AgentLog] = [qwen_code, claude_code, codex, gemini_cli, opencode, claude_stream, atif]

_USUAL_NAME = re.compile(r"(rollout-|agent-|[0-9a-f-]{36}\.).*jsonl|session-|ses_|trajectory\.")
_NEVER_A_LOG = re.compile(r"\.meta\.json$|/tool-results/")
_ONE_OBJECT = re.compile(r"\.json(\.\w+)?$")
_FILES_TRIED = 4
_ROWS_TRIED = 8
_BOOKKEEPING_ROWS = 100_000  # a stream may print a line for each token before its first reply
_NOT_A_LOG = "the file is no log that treeplay knows; record its agent with treeplay record"


class _LogFile(Struct):
    file: File
    agent: AgentLog
    opening: LogOpening


def holds_agent_logs(files: list[File], is_local: bool) -> bool:
    """Such a folder also holds settings, typed prompts and tools' results: no traces."""
    usual = islice((f for f in files if _USUAL_NAME.match(_base_name(f))), 4 * _FILES_TRIED)
    others = [file for file in files if ".jsonl" in file.name] or files
    return any(map(_is_log, [*usual, *others[:_FILES_TRIED]][: None if is_local else 1]))


def _is_log(file: File) -> bool:
    with suppress(InputError):
        rows = islice(decode_rows(file.chunks(), file.name), _BOOKKEEPING_ROWS)
        sound = (row if isinstance(row, Row) else Row({"type": ""}, file.name) for row in rows)
        return _first_claim(sound)[0] is not None
    return False


def _first_claim(rows: Iterator[Row]) -> tuple[AgentLog | None, Row | None]:
    """Return the first row that an agent claims, or else the last that is no bookkeeping.

    It stops at a row of a trace, so that a pipe is not waited on for more.
    """
    other = None
    for number, row in enumerate(rows, start=1):
        if agent := next((agent for agent in AGENTS if agent.claims(row)), None):
            return agent, row
        if "type" not in row.value:
            return None, row
        is_bookkeeping = row.get(("sessionId", "session_id")) is not None
        if number >= _ROWS_TRIED and (not is_bookkeeping or detect.format_of(row, ReadOptions())):
            return None, row
        other = other if is_bookkeeping else row
    return None, other


def _base_name(file: File) -> str:
    return file.name.rpartition("/")[2]


class AgentLogs:
    def __init__(self, source: str, files: list[File], options: ReadOptions) -> None:
        self._source, self._options = source, options
        self._problems: list[Skipped] = []
        found = _once_each(list(filter(None, map(self._open, files))))
        self._families = _families(found)
        self.format = "+".join(a.NAME for a in AGENTS if any(log.agent is a for log in found))

    def trees(self) -> Iterator[Tree | Skipped]:
        yield from self._problems
        trees = LogTrees(self._options)
        seen: set[int] = set()
        for family in self._families:
            problems: list[Skipped] = []
            files = [self._rows(each.file, problems) for each in family]
            log = []
            for item in family[0].agent.requests(files, self._options, seen):
                if isinstance(item, Skipped):
                    problems.append(item)
                else:
                    log.append(item)
            yield from problems
            yield from trees.of(log)

    def _open(self, file: File) -> _LogFile | None:
        if _NEVER_A_LOG.search(file.name) and file.name != self._source:
            return None
        if session := claude_code.session_of_subagent(file.name):
            return _LogFile(file, claude_code, LogOpening(math.inf, [session]))
        problems: list[Skipped] = []
        rows = self._opening_rows(file, problems)
        agent, row = _first_claim(rows)
        if agent and row:
            try:
                opening = agent.opening(chain([row], rows), file.name)
                return _LogFile(file, agent, opening) if opening else None
            except Malformed:
                problems = [damaged_line(self._name(file))]
        elif row:  # a .json file among logs is more likely to hold settings than to be one
            is_lines = ".jsonl" in file.name
            problems = [Skipped(self._name(file), "not_a_log", _NOT_A_LOG)] if is_lines else []
        self._problems += problems[:1]
        return None

    def _opening_rows(self, file: File, problems: list[Skipped]) -> Iterator[Row]:
        """Every file is opened before a run starts, so plain lines are read the quickest way."""
        count = 0
        with suppress(OSError, ValueError, RecursionError), file.open() as stored:
            while isinstance(value := orjson.loads(stored.readline(CHUNK_BYTES)), dict):
                count += 1
                yield Row(value, f"{file.name}:{count}")
        yield from islice(self._rows(file, problems), count, None)

    def _name(self, file: File) -> str:
        """A project's folder is named after its path, which is not for a run's files to keep."""
        if file.name == self._source:
            return file.name
        return f"{self._source.rstrip('/')}/**/{_base_name(file)}"

    def _rows(self, file: File, problems: list[Skipped]) -> Iterator[Row]:
        """An agent may be writing its log, or have been killed, so a last line may be cut off."""
        name, held = self._name(file), []
        try:
            for row in decode_rows(File(name, file.open).chunks(), name):
                if isinstance(row, Malformed):
                    held.append(Skipped(row.skipped.origin, "damaged", row.skipped.message))
                else:
                    problems += held
                    held.clear()
                    yield row
        except InputError as error:
            problems.append(Skipped(name, "damaged", str(error).removeprefix(f"{name}: ")))
        problems += held if _ONE_OBJECT.search(name) else held[:-1]


def _once_each(found: list[_LogFile]) -> list[_LogFile]:
    """Leave out what retells another log, as Harbor's trajectory does beside the agent's own."""
    kept: list[_LogFile] = []
    for agent in AGENTS:
        known = {key for log in kept for key in log.opening.keys}
        kept += [log for log in found if log.agent is agent and log.opening.retells not in known]
    return kept


def _families(found: list[_LogFile]) -> list[list[_LogFile]]:
    """Files that have a key in common, directly or through others. The oldest come first."""
    leaders: dict[tuple[str, str], tuple[str, str]] = {}

    def leader(key: tuple[str, str]) -> tuple[str, str]:
        while (above := leaders.setdefault(key, key)) != key:
            leaders[key] = key = leaders[above]
        return key

    for log in found:
        first, *others = (leader((log.agent.NAME, key)) for key in log.opening.keys)
        for other in others:
            leaders[leader(other)] = leader(first)
    families: dict[tuple[str, str], list[_LogFile]] = defaultdict(list)
    for log in sorted(found, key=lambda log: log.opening.start_s):
        families[leader((log.agent.NAME, log.opening.keys[0]))].append(log)
    return list(families.values())
