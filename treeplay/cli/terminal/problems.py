"""Print the problems of traces on stderr. After a few of one kind, the rest are only counted."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from treeplay.cli.terminal import screen
from treeplay.traces.model import Skipped

_MAX_PRINTED_PER_KIND = 5


@contextmanager
def problem_printer() -> Iterator[Callable[[Skipped], None]]:
    """Yield a function that prints a problem. On exit, print how many more there were."""
    counts: Counter[tuple[str, str]] = Counter()

    def print_problem(problem: Skipped) -> None:
        kind = (problem.reason, problem.remedy or problem.message)
        counts[kind] += 1
        if counts[kind] <= _MAX_PRINTED_PER_KIND:
            screen.note(f"{problem.origin}: {problem.reason}: {problem.message}")

    try:
        yield print_problem
    finally:
        for (reason, shared_text), count in counts.items():
            unprinted = count - _MAX_PRINTED_PER_KIND
            if unprinted > 0:
                screen.note(f"and {unprinted:,} more like that ({reason}): {shared_text}")
