"""How one table is read: its columns, how each writes its values, and what had to be assumed."""

import re
from collections.abc import Sequence

from treeplay.traces.model import NOTE, Skipped
from treeplay.traces.read.cells import Numbers, Times
from treeplay.traces.read.columns import find_columns, flag_for, listed, named, squeezed
from treeplay.traces.read.rows import Malformed, ReadOptions, Row

# Some well-known files leave the unit of their times unsaid: Mooncake and AIPerf, BurstGPT, Vidur.
_UNIT_BESIDE = {"inputlength": "ms", "outputlength": "ms", "textinput": "ms"}
_UNIT_BESIDE |= {"requesttokens": "s", "numprefilltokens": "s"}
_HINTS = {"time": ("time", "date", "when"), "session": ("session", "user"), "cached": ("cache",)}
_DATE = re.compile(r"\d{1,4}[./-]\d\d?[./-]\d{2,4}")
_SUMMED = re.compile(r"(n|num|total)?(model)?(requests|requestcount|calls)")
_SERIALIZED = re.compile(r"""\s*\[\s*\{\s*['"](role|content)['"]""")
# Text this much shorter than its count is a preview, or a title.
_PREVIEW_BYTES_PER_TOKEN, _LEAST_MISSING_TOKENS = 1, 200


class TableLayout:
    """Raises Malformed where the first rows leave something unclear that changes the load."""

    def __init__(self, sample: Sequence[Row], options: ReadOptions) -> None:
        self.notes: list[Skipped] = []
        self.columns = columns = find_columns(sample, named(options))
        self._sample, self._origin = sample, sample[0].origin
        self._names = list(dict.fromkeys(name for row in sample for name in row.value))
        self._plain_names = set(map(squeezed, self._names))
        self.counts = {
            role: Numbers(columns[role], sample, are_whole=True)
            for role in columns.keys() & ("input", "output", "cached", "written", "limit")
        }
        self._refuse_other_shapes()
        self.has_text = bool(columns.keys() & ("prompt", "instruction")) and not self._is_preview()
        self._require_lengths()
        self.is_cache_apart = self._is_cache_apart()
        self.times: dict[str, Times] = {}
        for role in filter(columns.__contains__, ("time", "end", "duration", "delay")):
            self._add_times(role)
        if self.has_text and "reply" in columns and not all(map(columns["reply"].of, sample)):
            self._note(f"where {columns['reply'].name!r} is empty, a request runs to its limit")
        self._note_unused()

    def _note(self, message: str) -> None:
        self.notes.append(Skipped(self._origin, NOTE, message))

    def _sampled(self, role: str) -> list[int]:
        """Its counts, with 0 for a cell that has none."""
        numbers = self.counts.get(role)
        return [numbers.count_or_zero(row) if numbers else 0 for row in self._sample]

    def _refuse_other_shapes(self) -> None:
        for name in self._names:
            cells = [row.value.get(name) for row in self._sample]
            if _SUMMED.fullmatch(squeezed(name)) and any(c not in (None, 1, "1") for c in cells):
                problem = f"{name!r} shows that a row sums several requests"
                raise Malformed(self._origin, f"{problem}; export a row for each request")
            holds_prompts = name == "messages" or name in (c.name for c in self.columns.values())
            if holds_prompts and any(_SERIALIZED.match(str(cell)) for cell in cells):
                problem = f"{name!r} holds lists of messages, but not as JSON in every row"
                raise Malformed(self._origin, f"{problem}; write them with json.dumps")

    def _is_preview(self) -> bool:
        if not self.counts.keys() >= {"input", "output"}:
            return False
        texts = [self.columns[r] for r in self.columns.keys() & ("prompt", "instruction", "system")]
        size = sum(len(str(text.of(row) or "")) for text in texts for row in self._sample)
        missing = sum(self._sampled("input")) - size / _PREVIEW_BYTES_PER_TOKEN
        if is_preview := missing > _LEAST_MISSING_TOKENS * len(self._sample):
            self._note("the text holds little of the counted tokens, so prompts are generated")
        return is_preview

    def _require_lengths(self) -> None:
        missing = [role for role in ("input", "output") if role not in self.columns]
        if missing and not self.has_text:
            filled = {n for row in self._sample for n, v in row.value.items() if v is not None}
            names = [name if name in filled else f"{name} (empty)" for name in self._names]
            flags = " ".join(f"--column {role}=NAME" for role in missing)
            remedy = f"pass {flags}" + (", or --column prompt=NAME for text" if missing[1:] else "")
            problem = f"which of {listed(names)} counts the {' and the '.join(missing)} tokens?"
            raise Malformed(self._origin, f"{problem} To say so, {remedy}")

    def _is_cache_apart(self) -> bool:
        """Anthropic counts cache reads and writes beside the input; others, as parts of it."""
        if self._plain_names & {"cachereadinputtokens", "cachecreationinputtokens"}:
            return "inputtokens" in self._plain_names or self._exceeds_input()
        if is_apart := self._exceeds_input():
            self._note("the cache's counts exceed the input's, so they are added to it")
        return is_apart

    def _exceeds_input(self) -> bool:
        rows = zip(*map(self._sampled, ("input", "cached", "written")), strict=True)
        return "input" in self.counts and any(read + written > n for n, read, written in rows)

    def _add_times(self, role: str) -> None:
        column = self.columns[role]
        usual = next((u for name, u in _UNIT_BESIDE.items() if name in self._plain_names), None)
        if role == "end" and "time" in self.times:
            usual = self.times["time"].unit
        times = Times(role, column, self._sample, usual)
        if times.unit is None:
            say = f"pass {flag_for(role, column, 's')} (or ms, us, ns, min, h, d)"
            if role in ("duration", "delay"):
                return self._note(f"{column.name!r} has no unit and is not used; to use it, {say}")
            if times.may_count_days:
                problem = f"{column.name!r} may be a spreadsheet's days"
                remedy = f"pass {flag_for(role, column, 'd')} if so, and else s or ms"
                raise Malformed(self._origin, f"{problem}; {remedy}")
            if all(amount.is_integer() for amount in times.amounts) and len(set(times.amounts)) > 1:
                raise Malformed(self._origin, f"{column.name!r} has no unit; {say}")
            self._note(f"{column.name!r} has no unit and is taken as seconds; to be sure, {say}")
            times.unit = "s"
        self.times[role] = times

    def _note_unused(self) -> None:
        used = {name for column in self.columns.values() for name in (column.name, column.day)}
        for role in (role for role in _HINTS if role not in self.columns):
            for name in (name for name in self._names if name not in used):
                is_date = role == "time" and _DATE.match(str(self._sample[0].value.get(name)))
                if is_date or any(word in name.lower() for word in _HINTS[role]):
                    self._note(f"{name!r} is not used; to use it, pass --column {role}=NAME")
                    break
