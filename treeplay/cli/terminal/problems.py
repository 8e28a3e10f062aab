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
        # Problems are of one kind if they have the same reason and the same remedy.
        remedy = problem.message.rpartition("; ")[2].partition(" (")[0]
        kind = (problem.reason, remedy)
        counts[kind] += 1
        if counts[kind] <= _MAX_PRINTED_PER_KIND:
            screen.note(f"{problem.origin}: {problem.reason}: {problem.message}")

    try:
        yield print_problem
    finally:
        for (reason, remedy), count in counts.items():
            unprinted = count - _MAX_PRINTED_PER_KIND
            if unprinted > 0:
                screen.note(f"and {unprinted:,} more like that ({reason}): {remedy}")
