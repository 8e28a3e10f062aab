"""This module holds what the streams of the Messages and the Responses API have in common.

Each event names its type, and the output is counted only once, at the end. A stream announces each
block of output, sends its deltas and then closes it. The final count may come well after the last
token, so the reply counts as finished when its last block is closed.

Finish reasons are stored under the names that the chat API gives them.
"""

from treeplay.errors import InputError
from treeplay.traces.chat.usage import usage_of
from treeplay.traces.model import JsonObject
from treeplay.traces.read.rows import Row
from treeplay.wire.reply import MALFORMED, Reply


class TypedEventReply(Reply):
    _closed_ns: int | None = None  # when the last block was closed; None while one is open

    def add_text(self, text: str | None, arrived_ns: int, is_answer: bool = False) -> None:
        """Record a delta. Reasoning and tool calls are output, but are not part of the answer."""
        self._closed_ns = None
        if not text:
            return
        if is_answer and self.texts is not None:
            self.texts.append(text)
        if not text.isascii():
            self.observed.extra_utf8_bytes += len(text.encode(errors="surrogatepass")) - len(text)
        self.add_output(len(text), None, arrived_ns)

    def close_block(self, arrived_ns: int) -> None:
        if self._closed_ns is None:
            self._closed_ns = arrived_ns

    def finish(self, reason: str, arrived_ns: int) -> None:
        self.observed.finished_ns = arrived_ns if self._closed_ns is None else self._closed_ns
        self.set_finish_reason(reason)

    def add_usage(self, usage: JsonObject, arrived_ns: int) -> None:
        try:
            counts = usage_of(Row(usage, "usage"))
        except InputError as error:
            return self.fail(MALFORMED, str(error))
        self.prompt_tokens, self.cached_tokens = counts.prompt, counts.cached
        self.add_output(0, counts.output, arrived_ns)
