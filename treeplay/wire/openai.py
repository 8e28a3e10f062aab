"""What OpenAI's two APIs share: how a stream is asked for, and what its events mean."""

import json
from typing import Annotated, Any

import msgspec

from treeplay.wire.reply import MALFORMED, Reply, words_of

STREAM_FIELDS = {
    "stream": True,
    # The running count makes the tokens of a cancelled request exact.
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}

_FAILED_FINISHES = ("abort", "error")

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _SpecDetails(msgspec.Struct, gc=False):
    spec_verify_ct: Count | None = None


class _Extension(msgspec.Struct, gc=False):
    cached_tokens_details: dict[str, Any] | None = None
    spec_tokens_details: _SpecDetails | None = None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    sglext: _Extension | None = None
    error: Any = None
    object: Any = None


_decode = msgspec.json.Decoder(_Chunk, strict=False).decode


class OpenAiReply(Reply):
    LAST_EVENT = "[DONE]"

    def on_event(self, data: bytes, arrived_ns: int) -> None:
        if data == b"[DONE]":
            self.done_ns = arrived_ns
            return
        try:
            chunk = _decode(data)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            try:  # the standard parser also takes NaN, and half of a surrogate pair
                chunk = msgspec.convert(json.loads(data), _Chunk, strict=False)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                return self.fail(MALFORMED, f"{error}: {words_of(data)}")
        if chunk.error is not None or chunk.object == "error":
            return self.fail("error event", words_of(data))
        chars = self._on_choice(chunk.choices[0]) if chunk.choices else 0
        tokens = None
        if (usage := chunk.usage) and (tokens := usage.completion_tokens) is not None:
            self.prompt_tokens = usage.prompt_tokens
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
        self.add_output(chars, tokens, arrived_ns)
        if chunk.sglext is not None:
            self._on_extension(chunk.sglext)

    def _on_choice(self, choice: _Choice) -> int:
        if choice.finish_reason:
            self.finish_reason = choice.finish_reason[:40].encode(errors="replace").decode()
            if choice.finish_reason in _FAILED_FINISHES:
                self.fail("aborted by the server", f"finish_reason is {choice.finish_reason}")
        delta = choice.delta
        answer = (choice.text if delta is None else delta.content) or ""
        if self.texts is not None:
            self.texts.append(answer)
        if delta is None:
            return len(answer)
        chars = len(answer) + len(delta.reasoning_content or delta.reasoning or "")
        for call in delta.tool_calls or ():
            if call.function:
                chars += len(call.function.name or "") + len(str(call.function.arguments or ""))
        return chars

    def _on_extension(self, extension: _Extension) -> None:
        if tiers := extension.cached_tokens_details:
            self.cached_by_tier = {
                tier: tokens
                for tier, tokens in tiers.items()
                if tier.isidentifier() and type(tokens) is int and 0 <= tokens <= 2**31
            }
        if extension.spec_tokens_details:
            self.verify_steps = extension.spec_tokens_details.spec_verify_ct
