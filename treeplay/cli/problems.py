"""What is wrong with a corpus, on stderr. A mistake that every row repeats is counted."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treeplay.cli import screen
from treeplay.traces.model import Skipped

_MOST_OF_A_KIND = 5


@contextmanager
def problem_notes() -> Iterator[Callable[[Skipped], None]]:
    seen: Counter[tuple[str, str]] = Counter()

    def note(problem: Skipped) -> None:
        kind = problem.reason, problem.message.rpartition("; ")[2].partition(" (")[0]  # the remedy
        seen[kind] += 1
        if seen[kind] <= _MOST_OF_A_KIND:
            screen.note(f"{problem.origin}: {problem.reason}: {problem.message}")

    try:
        yield note
    finally:
        for (reason, remedy), times in seen.items():
            if times > _MOST_OF_A_KIND:
                screen.note(f"and {times - _MOST_OF_A_KIND:,} more like that ({reason}): {remedy}")
