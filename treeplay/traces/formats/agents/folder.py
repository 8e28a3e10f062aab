"""Read a file or folder of agents' own logs.

Logs are recognized by their content, and other files in the folder are ignored. Only the first
lines of each log are read before the first tree; the rest is read as the run needs sessions.
Related files (subagents, forks and resumed sessions) are read together as one group, oldest group
first. A damaged line is reported, but a truncated last line is not.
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
from msgspec.structs import replace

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
from treeplay.traces.infer.logs.request import LoggedRequest, LogHeader, damaged_line
from treeplay.traces.infer.logs.trees import LogTreeBuilder
from treeplay.traces.model import Skipped, Tree
from treeplay.traces.read.files import CHUNK_BYTES, File
from treeplay.traces.read.json_rows import decode_rows
from treeplay.traces.read.rows import Malformed, ReadOptions, Row


class AgentLogFormat(Protocol):
    """Each module that reads one agent's log provides these names."""

    NAME: str

    def claims(self, row: Row) -> bool:
        """Return whether the row shows that its file is this agent's log."""

    def read_opening(self, rows: Iterator[Row], file_name: str) -> LogHeader | None:
        """Return the log's start time and grouping keys, or None if it has no conversation.

        `rows` starts with the claimed row.
        """

    def read_requests(
        self, files: list[Iterator[Row]], options: ReadOptions, seen: set[int]
    ) -> Iterator[LoggedRequest | Skipped]:
        """Yield the requests of one group of related files.

        `seen` holds a hash of each request of earlier groups, so that a copy is counted once.
        """


# A session may be present in several formats. The most detailed format comes first, and is read.
AGENTS: list[AgentLogFormat] = [
    qwen_code,
    claude_code,
    codex,
    gemini_cli,
    opencode,
    claude_stream,
    atif,
]

_TYPICAL_LOG_NAME = re.compile(
    r"(rollout-|agent-|[0-9a-f-]{36}\.).*jsonl|session-|ses_|trajectory\."
)
_NEVER_A_LOG = re.compile(r"\.meta\.json$|/tool-results/")
_SINGLE_OBJECT_FILE = re.compile(r"\.json(\.\w+)?$")
_FILES_TO_PROBE = 4
_ROWS_TO_PROBE = 8
_MAX_BOOKKEEPING_ROWS = 100_000  # a stream may print a line for each token before its first reply
_UNKNOWN_LOG_MESSAGE = "the file is in no known log format; record its agent with treeplay record"


class _LogFile(Struct):
    file: File
    agent: AgentLogFormat
    opening: LogHeader


def holds_agent_logs(files: list[File], is_local: bool) -> bool:
    """Return whether the files include an agent's log, by probing a few of them.

    An agent's folder also holds settings, prompt history and tool results, which are not traces,
    so files with a typical name are probed first.
    """
    typical = (file for file in files if _TYPICAL_LOG_NAME.match(_base_name(file)))
    others = [file for file in files if ".jsonl" in file.name] or files
    candidates = [*islice(typical, 4 * _FILES_TO_PROBE), *others[:_FILES_TO_PROBE]]
    if not is_local:
        candidates = candidates[:1]  # each probe may be a download
    return any(map(_is_log, candidates))


def _is_log(file: File) -> bool:
    with suppress(InputError):
        rows = islice(decode_rows(file.chunks(), file.name), _MAX_BOOKKEEPING_ROWS)
        decoded = (row if isinstance(row, Row) else Row({"type": ""}, file.name) for row in rows)
        return _first_claim(decoded)[0] is not None
    return False


def _first_claim(rows: Iterator[Row]) -> tuple[AgentLogFormat | None, Row | None]:
    """Return the first format to claim a row, and that row.

    If none does, return None and the last row read that is not bookkeeping. Reading stops at a
    row of an ordinary trace, so that it does not block on a pipe.
    """
    last_other = None
    for number, row in enumerate(rows, start=1):
        for agent in AGENTS:
            if agent.claims(row):
                return agent, row
        if "type" not in row.value:
            return None, row
        is_bookkeeping = row.get(("sessionId", "session_id")) is not None
        if number >= _ROWS_TO_PROBE and (
            not is_bookkeeping or detect.format_of(row, ReadOptions())
        ):
            return None, row
        if not is_bookkeeping:
            last_other = row
    return None, last_other


def _base_name(file: File) -> str:
    return file.name.rpartition("/")[2]


class AgentLogs:
    """This class indexes the logs in a folder, and then reads them one group at a time."""

    def __init__(self, source: str, files: list[File], options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._problems: list[Skipped] = []
        logs = _drop_duplicate_sessions(list(filter(None, map(self._open, files))))
        self._file_groups = _group_related_files(logs)
        present = [agent for agent in AGENTS if any(log.agent is agent for log in logs)]
        self.format = "+".join(agent.NAME for agent in present)

    def trees(self) -> Iterator[Tree | Skipped]:
        yield from self._problems
        trees = LogTreeBuilder(self._options)
        seen: set[int] = set()
        for group in self._file_groups:
            problems: list[Skipped] = []
            files = [self._read_rows(log_file.file, problems) for log_file in group]
            log = []
            for item in group[0].agent.read_requests(files, self._options, seen):
                if isinstance(item, Skipped):
                    problems.append(item)
                else:
                    log.append(item)
            yield from problems
            yield from trees.build(log)

    def _open(self, file: File) -> _LogFile | None:
        if _NEVER_A_LOG.search(file.name) and file.name != self._source:
            return None
        if session := claude_code.session_of_subagent(file.name):
            return _LogFile(file, claude_code, LogHeader(math.inf, [session]))
        problems: list[Skipped] = []
        rows = self._read_opening_rows(file, problems)
        agent, row = _first_claim(rows)
        if agent and row:
            try:
                opening = agent.read_opening(chain([row], rows), file.name)
                return _LogFile(file, agent, opening) if opening else None
            except Malformed:
                problems = [damaged_line(self._display_name(file))]
        elif row and ".jsonl" in file.name:
            problems = [Skipped(self._display_name(file), "not_a_log", _UNKNOWN_LOG_MESSAGE)]
        elif row:
            problems = []  # an unknown .json file among logs most likely holds settings
        self._problems += problems[:1]
        return None

    def _read_opening_rows(self, file: File, problems: list[Skipped]) -> Iterator[Row]:
        """Yield a file's rows, by the fastest route for as long as they are plain JSON Lines.

        Speed matters because every file is opened before a run starts.
        """
        count = 0
        with suppress(OSError, ValueError, RecursionError), file.open() as stored:
            while isinstance(value := orjson.loads(stored.readline(CHUNK_BYTES)), dict):
                count += 1
                yield Row(value, f"{file.name}:{count}")
        yield from islice(self._read_rows(file, problems), count, None)

    def _display_name(self, file: File) -> str:
        """Return the file's name for messages, with the folders between replaced by `**`.

        Agents name a project's folder after its path, which a run's files must not keep.
        """
        if file.name == self._source:
            return file.name
        return f"{self._source.rstrip('/')}/**/{_base_name(file)}"

    def _read_rows(self, file: File, problems: list[Skipped]) -> Iterator[Row]:
        """Yield a file's rows, and add its damaged lines to `problems`.

        A bad last line is not reported, since the agent may still be writing or have been killed.
        """
        name = self._display_name(file)
        damaged: list[Skipped] = []  # since the last good row
        try:
            for row in decode_rows(File(name, file.open).chunks(), name):
                if isinstance(row, Malformed):
                    damaged.append(replace(row.skipped, reason="damaged"))
                else:
                    problems += damaged
                    damaged.clear()
                    yield row
        except InputError as error:
            problems.append(Skipped(name, "damaged", str(error).removeprefix(f"{name}: ")))
        problems += damaged if _SINGLE_OBJECT_FILE.search(name) else damaged[:-1]


def _drop_duplicate_sessions(logs: list[_LogFile]) -> list[_LogFile]:
    """Drop each log whose session is also present in a more detailed format.

    For example, Harbor writes its trajectory beside the agent's own log.
    """
    unique: list[_LogFile] = []
    for agent in AGENTS:
        known_keys = {key for log in unique for key in log.opening.keys}
        unique += [
            log
            for log in logs
            if log.agent is agent and log.opening.repeats_session not in known_keys
        ]
    return unique


def _group_related_files(logs: list[_LogFile]) -> list[list[_LogFile]]:
    """Group the files that share a key, directly or through other files, oldest first."""
    parents: dict[tuple[str, str], tuple[str, str]] = {}  # a union-find over (format, key)

    def root_of(key: tuple[str, str]) -> tuple[str, str]:
        while (parent := parents.setdefault(key, key)) != key:
            grandparent = parents[parent]
            parents[key] = grandparent
            key = grandparent
        return key

    for log in logs:
        first, *others = (root_of((log.agent.NAME, key)) for key in log.opening.keys)
        for other in others:
            parents[root_of(other)] = root_of(first)
    groups: dict[tuple[str, str], list[_LogFile]] = defaultdict(list)
    for log in sorted(logs, key=lambda log: log.opening.start_s):
        groups[root_of((log.agent.NAME, log.opening.keys[0]))].append(log)
    return list(groups.values())
