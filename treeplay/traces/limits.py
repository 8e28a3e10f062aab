"""These limits on what a trace may hold are well above real use. docs/inputs.md lists them."""

from treeplay.errors import InputError

FILE_BYTES = 64 * 2**30  # after decompression
ROW_BYTES = 512 * 2**20
CELL_CHARACTERS = 32_000_000  # Python's CSV reader needs four bytes for each character.
ROW_VALUES = 10_000_000  # JSON values in a row, not counting ids that are held as ranges
BAD_ROWS = 1000  # consecutive rows that cannot be read
SUBAGENT_DEPTH = 32
MESSAGES = 50_000_000  # summed over all prompts of a tree; about 7,000 turns of one agent
# This limits the messages and blocks of real text in a tree. Each change of tools counts the whole
# history again.
MEASURED_PIECES = 5_000_000
TOKENS = 100_000_000  # in one prompt or reply
TIME = 1e15  # This is large enough for a Unix time in milliseconds.


def exceeded(origin: str, what: str, remedy: str) -> InputError:
    """Return the error for an exceeded limit. `what` must state the limit."""
    return InputError(f"{origin}: {what}, which is the limit; {remedy}")
