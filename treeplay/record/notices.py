"""What the proxy tells the process that writes the recording, and what that answers."""

import struct

import msgspec

# A notice lies in memory that both share. The pipe carries only its offset and its size.
PLACE = struct.Struct("!QQ")


class RequestSeen(msgspec.Struct, tag=True, array_like=True):
    """Sent once the reply has begun, so that hashing it does not delay the first token."""

    number: int
    api: str
    unix_s: float
    headers: dict[str, str]  # only those that name an agent
    encoding: str
    body: bytes


class ResponseSeen(msgspec.Struct, tag=True, array_like=True):
    number: int
    status: int | None
    first_byte_s: float | None
    latency_s: float
    encoding: str
    body: bytes


class RecordedCounts(msgspec.Struct):
    notices: int = 0  # that have been read, so that their memory is free
    recorded: int = 0
    failed: int = 0  # of those
    missed: int = 0  # they passed, but are not in the file; only the proxy knows
