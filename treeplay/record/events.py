"""Define the events that the proxy sends to the writer process, and the counts that come back."""

import struct

import msgspec

# An event is stored in shared memory. The pipe carries only its offset and its size.
EVENT_LOCATION = struct.Struct("!QQ")


class RequestEvent(msgspec.Struct, tag=True, array_like=True):
    """The proxy sends this once the reply has begun, so hashing does not delay the first token."""

    number: int
    api: str
    unix_s: float
    headers: dict[str, str]  # only those that name an agent
    encoding: str
    body: bytes


class ResponseEvent(msgspec.Struct, tag=True, array_like=True):
    """The proxy sends this when the response is complete or a connection has closed."""

    number: int
    status: int | None
    first_byte_s: float | None
    latency_s: float
    encoding: str
    body: bytes


class RecordedCounts(msgspec.Struct):
    events_read: int = 0  # the proxy may reuse the memory of these events
    recorded: int = 0
    failed: int = 0  # among the recorded requests
    missed: int = 0  # requests that were relayed but not recorded; the proxy fills this in
