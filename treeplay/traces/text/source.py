"""The text that prompts are cut from: generated, or read from the user's `--corpus`."""

import codecs
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from treeplay.errors import InputError
from treeplay.traces.read.pipes import read_pipe
from treeplay.traces.text.grammar import generate

SOURCE_BYTES = 1_600_000  # about 500,000 tokens
FEWEST_DISTINCT_WORDS = 50
LONGEST_WORD_BYTES = 80
BROKEN_WORD_BYTES = 24

_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's mark, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff\ufffd]")
# The opening of <|im_end|>, </think>, [INST] and the like. Chat templates and servers act on
# these: they end the turn, drop the text before them, or expect an image.
_SPECIAL_TOKEN = re.compile(r"<(?=[|\uff5c]|/?[\w:]{1,40}[>|])|\[(?=/?[A-Z_]{3,40}\])")
_LONE_SPACE = re.compile(r" (?<=\S )(?=\S)")


def source_text(seed: int, corpus: Path | None) -> str:
    if corpus is None:
        return generate(seed, SOURCE_BYTES)
    try:
        text = _SPECIAL_TOKEN.sub(r"\g<0> ", _read_corpus(corpus.expanduser()))
    except OSError as error:
        raise InputError(
            f"--corpus {error.filename or corpus}: {error.strerror}; name a readable text file "
            "or folder"
        ) from error
    if (distinct := len(set(split_words(text)))) < FEWEST_DISTINCT_WORDS:
        raise InputError(
            f"--corpus {corpus}: {distinct} different words are too few to build prompts from "
            f"(binary and hidden files are skipped); give plain text with {FEWEST_DISTINCT_WORDS} "
            "or more, at best 2 MB of it"
        )
    return text


def split_words(text: str, longest_bytes: int = LONGEST_WORD_BYTES) -> Iterator[str]:
    """Words as the pool defines them. Text with few spaces, such as Chinese, is given more."""
    for word in _LONE_SPACE.split(text.strip()):
        size = len(word.encode())
        if 0 < size <= longest_bytes:
            yield " " + word
        elif size:
            step = len(word) * BROKEN_WORD_BYTES // size
            # Break between runs of letters where there is such a place.
            pieces = re.findall(rf"(?s)\S.{{0,{step}}}(?:\b|$)|\S.{{0,{step}}}", word)
            yield from (" " + piece.rstrip() for piece in pieces)


def _read_corpus(corpus: Path) -> str:
    texts, wanted = [], SOURCE_BYTES
    for path in _files(corpus) if corpus.is_dir() else [corpus]:
        # It may be a pipe, which a plain open would wait for with no regard to signals.
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = read_pipe(file.fileno(), wanted)
        if text := _text_in(data):
            texts.append(text)
            wanted -= len(data)
        if wanted <= 0:
            break
    return "\n".join(texts)


def _files(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from filter(Path.is_file, paths)


def _text_in(data: bytes) -> str:
    """The text of a file, or nothing if it is binary."""
    encoding = _guess_encoding(data)
    if encoding is None:
        return ""
    text = data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
    text, removed = _CONTROL.subn("", text)
    return text if removed <= 1 + len(text) // 20 else ""


def _guess_encoding(data: bytes) -> str | None:
    """Not charset-normalizer: one bad byte, or an end cut in mid-character, misleads it."""
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if data.startswith(mark):
            return encoding
    if 0 in data:
        even, odd = data[::2].count(0), data[1::2].count(0)
        if abs(even - odd) < len(data) / 4:
            return None
        return "utf-16-be" if even > odd else "utf-16-le"
    non_ascii = len(data) - len(data.decode("ascii", "ignore"))
    if data.decode("utf-8", "replace").count("\ufffd") <= non_ascii / 10:
        return "utf-8"
    if non_ascii < len(data) / 4:
        return "cp1252"
    for encoding in ("shift_jis", "gb18030"):
        with suppress(UnicodeDecodeError):
            codecs.getincrementaldecoder(encoding)().decode(data)  # the end may be cut off
            return encoding
    return "cp1251"
