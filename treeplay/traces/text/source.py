"""This module supplies the text that prompts are cut from: generated, or read from `--corpus`."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from treeplay.errors import InputError
from treeplay.traces.read.encoding import encoding_of
from treeplay.traces.read.pipes import read_pipe
from treeplay.traces.text.grammar import generate

SOURCE_BYTES = 1_600_000  # about 500,000 tokens
MIN_DISTINCT_WORDS = 50
LONGEST_WORD_BYTES = 80
BROKEN_WORD_BYTES = 24

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]")
# Chat templates and servers act on these tokens: they end the turn, drop the text before them, or
# expect an image. A tokenizer.json does not mark all of them as special, and some models have no
# such file.
CHAT_TOKEN = re.compile(
    r"<[|\uff5c][^\s<>]{1,60}[|\uff5c]>|</?(think|tool_call|tool_response)>"
    r"|<(start|end)_of_(turn|image)>|\[/?(INST|THINK|TOOL_CALLS)\]"
)
_TAG = re.compile(r"(</?[\w:-]{1,40}>)", re.ASCII)
_LONE_SPACE = re.compile(r" (?<=\S )(?=\S)")


def source_text(seed: int, corpus: Path | None, special_tokens: Iterable[str] | None = None) -> str:
    """Return the text, with a space put into each special token so that no server acts on it.

    `special_tokens` are the tokenizer's. If they are None, well-known chat tokens are broken
    instead.
    """
    if corpus is None:
        return generate(seed, SOURCE_BYTES)
    try:
        text = _read_corpus(corpus.expanduser())
    except OSError as error:
        raise InputError(
            f"--corpus {error.filename or corpus}: {error.strerror}; name a readable text file "
            "or folder"
        ) from error
    if special_tokens is None:
        special_tokens = {match[0] for match in CHAT_TOKEN.finditer(text)}
    for token in sorted(special_tokens):
        text = text.replace(token, f"{token[0]} {token[1:]}")
    if (distinct := len(set(split_words(text)))) < MIN_DISTINCT_WORDS:
        raise InputError(
            f"--corpus {corpus}: {distinct} different words are too few to build prompts from "
            f"(binary and hidden files are skipped); give plain text with {MIN_DISTINCT_WORDS} "
            "or more, ideally about 2 MB of it"
        )
    return text


def split_words(text: str, longest_bytes: int = LONGEST_WORD_BYTES) -> Iterator[str]:
    """Split text into the pool's words. Add spaces to text that has few, such as Chinese."""
    for word in _LONE_SPACE.split(text.strip()):
        size = len(word.encode())
        if 0 < size <= longest_bytes or _TAG.fullmatch(word):
            yield " " + word
        elif _TAG.search(word):  # Spaces go around a tag, never into it.
            for part in _TAG.split(word):
                yield from split_words(part, longest_bytes)
        elif size:
            step = len(word) * BROKEN_WORD_BYTES // size
            # Break between runs of letters where there is such a place.
            pieces = re.findall(rf"(?s)\S.{{0,{step}}}(?:\b|$)|\S.{{0,{step}}}", word)
            yield from (" " + piece.rstrip() for piece in pieces)


def _read_corpus(corpus: Path) -> str:
    texts, remaining_bytes = [], SOURCE_BYTES
    for path in _files(corpus) if corpus.is_dir() else [corpus]:
        # The path may be a pipe, and a blocking open would wait for its writer and ignore signals.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = read_pipe(file.fileno(), remaining_bytes)
        if text := _text_in(data, path, is_cut=len(data) == remaining_bytes):
            texts.append(text)
            remaining_bytes -= len(data)
        if remaining_bytes <= 0:
            break
    return "\n".join(texts)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _text_in(data: bytes, path: Path, is_cut: bool) -> str:
    """Return the text of a file, or an empty string if the file is binary."""
    encoding = encoding_of(_whole_characters(data) if is_cut else data)
    if encoding is None and 0 in data:
        return ""
    if encoding is None:
        raise InputError(
            f"--corpus {path}: it is damaged, or its encoding is unknown; save it as UTF-8, or "
            "remove it"
        )
    text = data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
    text, removed = _CONTROL.subn("", text)
    return text if removed <= 1 + len(text) // 20 else ""


def _whole_characters(data: bytes) -> bytes:
    """Cut the data before a space or a line end, at a multiple of four bytes as UTF-32 needs."""
    ends = (end for end in reversed(range(0, len(data), 4)) if data[end] <= ord(" "))
    return data[: next(ends, 0)]
