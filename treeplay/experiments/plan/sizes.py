"""The size of a tier, in tokens or in bytes."""

import re
from argparse import ArgumentTypeError
from dataclasses import dataclass

from treeplay.errors import InputError
from treeplay.store.plan import BYTES_PER_GB, short
from treeplay.values import count, number

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_MOST_TOKENS = 10**13


@dataclass(frozen=True)
class ByteSize:
    bytes: float

    def __bool__(self) -> bool:
        return bool(self.bytes)


@dataclass(frozen=True)
class HostTier:
    """A host tier, sized in device pools or in tokens. With neither, there is none."""

    ratio: float = 0.0
    tokens: int = 0
    gb: float = 0.0  # if the tokens were given as that

    @property
    def label(self) -> str:
        size = f"{self.ratio:g} x device" if self.ratio else short(self.tokens)
        size = f"{self.gb:g} GB" if self.gb else size
        return f"host tier of {size}" if self.ratio or self.tokens else "no host tier"


def host_tier(size: int | ByteSize, bytes_per_token: int | None) -> HostTier:
    gb = size.bytes / BYTES_PER_GB if isinstance(size, ByteSize) else 0.0
    return HostTier(tokens=in_tokens(size, bytes_per_token), gb=gb)


def tokens_or_bytes(text: str) -> int | ByteSize:
    """40G is a count of tokens. Only a B makes it bytes, as in 40GB or 40GiB."""
    if found := re.fullmatch(r"([\d_.]+) *(?:([kmgt])(i?))?b", text.strip().lower()):
        return ByteSize(number(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2] or ""])
    try:
        return count(text)
    except ArgumentTypeError:
        raise ArgumentTypeError(f"{text!r} is not a size such as 256k (tokens) or 40GB") from None


def gigabytes(text: str) -> ByteSize:
    """As SGLang's --hicache-size, a bare number is decimal GB."""
    size = tokens_or_bytes(text) if text.lower().endswith("b") else None
    return size if isinstance(size, ByteSize) else ByteSize(number(text) * BYTES_PER_GB)


def byte_count(text: str) -> int:
    size = tokens_or_bytes(text)
    return round(size.bytes) if isinstance(size, ByteSize) else size


def in_tokens(size: int | ByteSize, bytes_per_token: int | None) -> int:
    if not isinstance(size, ByteSize):
        return size
    if size and not bytes_per_token:
        raise InputError(
            "a size in bytes needs the size of a token; give --kv-bytes-per-token (the KV cache's "
            "bytes on one GPU over its tokens, both in SGLang's log), or --like a run that has it"
        )
    return min(int(size.bytes // (bytes_per_token or 1)), _MOST_TOKENS)
