"""A flat row for each request: its token counts or its prompt, and perhaps a time and a session."""

from collections.abc import Iterator
from itertools import chain, islice, pairwise

from treeplay.traces.chat.replies import is_failure
from treeplay.traces.chat.senders import SentBy
from treeplay.traces.chat.usage import TokenCounts
from treeplay.traces.infer.conversation import ChatRequest
from treeplay.traces.infer.log_trees import LogTrees
from treeplay.traces.infer.logged import LoggedRequest, wordless
from treeplay.traces.infer.messages import Message, estimated_tokens
from treeplay.traces.model import NOTE, Skipped, Tree
from treeplay.traces.read.cells import Numbers, Times
from treeplay.traces.read.columns import find_columns, flag_for, listed, named, squeezed
from treeplay.traces.read.lines import UNDECODED
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

NAME = "table"

_SAMPLE_ROWS = 1000
_ASKING = ("instruction", "prompt")  # Alpaca has both
# Some well-known files leave the unit of their times unsaid: Mooncake and AIPerf, BurstGPT, Vidur.
_UNIT_BESIDE = {"inputlength": "ms", "outputlength": "ms", "textinput": "ms", "requesttokens": "s"}
_UNIT_BESIDE |= {"numprefilltokens": "s"}


def claims(row: Row) -> bool:
    try:
        found = find_columns([row], {})
    except Malformed:
        return True
    return row.is_of_table or not found.keys().isdisjoint(("input", "prompt", "instruction"))


def read(rows: Iterator[Row], options: ReadOptions) -> Iterator[Tree | Skipped]:
    """Rows that are in order and name no session are read as the run needs them."""
    sample = list(islice(rows, _SAMPLE_ROWS))
    trees = LogTrees(options)
    try:
        table = _TableReader(sample, options, trees)
    except Malformed as error:
        yield error.skipped
        return
    yield from table.notes
    first = list(table.requests(iter(sample)))
    starts_s = [each.start_s for each in first if isinstance(each, LoggedRequest)]
    is_in_order = all(earlier <= later for earlier, later in pairwise(starts_s))
    is_streamed = is_in_order and table.columns.keys().isdisjoint(("session", "agent"))
    log = []
    for item in chain(first, table.requests(rows)):
        if isinstance(item, Skipped):
            yield item
        elif is_streamed:
            yield from trees.of([item])
            trees.forget_prompts()
        else:
            log.append(item)
    yield from trees.of(log)


class _TableReader:
    def __init__(self, sample: list[Row], options: ReadOptions, trees: LogTrees) -> None:
        self.notes: list[Skipped] = []
        self.columns = columns = find_columns(sample, named(options))
        self._origin, self._trees = sample[0].origin, trees
        self._has_text = "prompt" in columns or "instruction" in columns
        names = list(dict.fromkeys(name for row in sample for name in row.value))
        self._check_lengths(names, sample)
        self._counts = {
            role: Numbers(columns[role], sample, are_whole=True)
            for role in columns.keys() & ("input", "output", "cached", "written", "limit")
        }
        # In Anthropic's names, cache reads and writes are not part of the input.
        self._is_cache_apart = "inputtokens" in (plain := set(map(squeezed, names))) and (
            not plain.isdisjoint(("cachereadinputtokens", "cachecreationinputtokens"))
            or {"cachereadtokens", "cachecreationtokens"} <= plain
        )
        usual = next((unit for name, unit in _UNIT_BESIDE.items() if name in plain), None)
        self._times: dict[str, Times] = {}
        for role in ("time", "end", "duration", "delay"):
            if role in columns:
                self._add_times(Times(role, columns[role], sample, usual))
        if "reply" in columns and not all(map(columns["reply"].of, sample)):
            self._note(f"where {columns['reply'].name!r} is empty, a request runs to its limit")
        unused = [name for name in names if name not in {c.name for c in columns.values()}]
        for role, words in (("time", ("time", "date", "when")), ("session", ("session", "user"))):
            hinted = [name for name in unused if any(word in name.lower() for word in words)]
            if hinted and role not in columns:
                self._note(
                    f"{hinted[0]!r} is not used; if it is the {role}, pass --column {role}=NAME"
                )

    def _check_lengths(self, names: list[str], sample: list[Row]) -> None:
        missing = [role for role in ("input", "output") if role not in self.columns]
        if missing and not self._has_text:
            empty = [name for name in names if all(row.value.get(name) is None for row in sample)]
            names = [f"{name} (empty)" if name in empty else name for name in names]
            flags = " ".join(f"--column {role}=NAME" for role in missing)
            remedy = f"pass {flags}" + (", or --column prompt=NAME for text" if missing[1:] else "")
            problem = f"which of {listed(names)} counts the {' and the '.join(missing)} tokens?"
            raise Malformed(self._origin, f"{problem} To say so, {remedy}")

    def _add_times(self, times: Times) -> None:
        role, column = times.role, times.column
        if times.unit is None and role == "end" and "time" in self._times:
            times.unit = self._times["time"].unit
        if times.unit is None:
            say = f"pass {flag_for(role, column, 's')} (or ms, us, ns, min, h, d)"
            has_fractions = not all(amount.is_integer() for amount in times.amounts)
            if role in ("duration", "delay"):
                return self._note(f"{column.name!r} has no unit and is not used; to use it, {say}")
            if times.may_count_days:
                remedy = f"pass {flag_for(role, column, 'd')} if so, and else s or ms"
                raise Malformed(
                    self._origin, f"{column.name!r} may be a spreadsheet's days; {remedy}"
                )
            if not has_fractions and len(set(times.amounts)) > 1:
                raise Malformed(self._origin, f"{column.name!r} has no unit; {say}")
            self._note(f"{column.name!r} has no unit and is taken as seconds; to be sure, {say}")
            times.unit = "s"
        self._times[role] = times

    def _note(self, message: str) -> None:
        self.notes.append(Skipped(self._origin, NOTE, message))

    def requests(self, rows: Iterator[Row]) -> Iterator[LoggedRequest | Skipped]:
        for row in rows:
            try:
                yield self._request(row)
            except Malformed as error:
                yield error.skipped

    def _request(self, row: Row) -> LoggedRequest | Skipped:
        if is_failure(self._label(row, "status")):
            return Skipped(row.origin, "failed", "the request failed when it was logged")
        counts = {role: numbers.count(row) for role, numbers in self._counts.items()}
        times_s = {role: times.seconds(row) for role, times in self._times.items()}
        for role in (*([] if self._has_text else ["input", "output"]), *times_s.keys() & {"time"}):
            if {**counts, **times_s}[role] is None:
                raise Malformed(row.origin, f"{self.columns[role].name} is missing; add it")
        prompt, cached = counts.get("input"), counts.get("cached")
        if prompt is not None and self._is_cache_apart:
            prompt += (cached or 0) + (counts.get("written") or 0)
        if prompt == 0 and not self._has_text:
            return Skipped(row.origin, "failed", "the request has no input tokens, so it never ran")
        if prompt and cached and cached > prompt:
            problem = f"{self.columns['cached'].name} is above {self.columns['input'].name}"
            raise Malformed(row.origin, f"{problem}; add the cached tokens to the input")
        start_s, end_s = times_s.get("time"), times_s.get("end")
        api_time_s = times_s.get("duration") or 0.0
        if end_s is not None:
            start_s = end_s - api_time_s if start_s is None else start_s
            api_time_s = end_s - start_s
        logged = LoggedRequest(
            origin=row.origin,
            timed=start_s is not None,
            start_s=start_s or 0.0,
            api_time_s=max(api_time_s, 0.0),
            pause_s=max(times_s.get("delay") or 0.0, 0.0),
            usage=TokenCounts(prompt, counts.get("output"), cached),
            sender=self._sender(row),
            kind=self._label(row, "model") or "",
        )
        if self._has_text and not any(self._text(row, role) for role in _ASKING):
            return Skipped(row.origin, "empty", "the row has no prompt")
        if self._has_text:
            self._add_text(logged, row, counts.get("limit"))
        return logged

    def _sender(self, row: Row) -> SentBy:
        session, agent, parent = (self._label(row, role) for role in ("session", "agent", "parent"))
        name = session
        if session and not squeezed(self.columns["session"].name).endswith(("id", "session")):
            name = wordless(session)  # a column such as `conversation` may hold words
        if "agent" not in self.columns:
            return SentBy(name, session, parent)
        within = f"{session}/" if session else ""
        return SentBy(name, f"{within}{agent or ''}", parent and f"{within}{parent}")

    def _add_text(self, logged: LoggedRequest, row: Row, limit: int | None) -> None:
        system, reply = self._text(row, "system"), self._text(row, "reply")
        asked = "\n\n".join(filter(None, (self._text(row, role) for role in _ASKING)))
        said = [("system", system)] if system else []
        for pair in row.get("history") or () if isinstance(row.get("history"), list) else ():
            if not (isinstance(pair, list) and list(map(type, pair)) == [str, str]):
                raise row.misshapen("history", "a list of pairs of a prompt and its reply")
            said += zip(("user", "assistant"), pair, strict=True)
        messages = tuple(self._message(row, *each) for each in [*said, ("user", asked)])
        reply_tokens = logged.usage.output
        if reply_tokens is None and reply:
            reply_tokens = estimated_tokens(len(reply.encode(errors="replace")))
        logged.turn = ChatRequest(messages, {}, reply_tokens, limit)
        logged.prompt = self._trees.prompts.path(logged.turn.pieces())

    def _message(self, row: Row, role: str, content: str) -> Message:
        return self._trees.meter.message(Row({"role": role, "content": content}, row.origin))

    def _text(self, row: Row, role: str) -> str | None:
        text = self._label(row, role)
        if text and row.is_of_table and UNDECODED in text:
            raise Malformed(row.origin, "not valid UTF-8; save the file as UTF-8")
        return text

    def _label(self, row: Row, role: str) -> str | None:
        if (column := self.columns.get(role)) is None:
            return None
        return Row({column.name: column.of(row)}, row.origin).label(column.name)
