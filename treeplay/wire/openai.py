"""This module parses the streams of OpenAI's chat and plain completions APIs.

The output count is the server's `completion_tokens`. Reasoning tokens that it leaves out are added
if the usage names them or the stream shows them. Any other surplus in `total_tokens` is recorded
but not counted.
"""

from typing import Annotated, Any

import msgspec

from treeplay.traces.chat.output import generated_text
from treeplay.wire.reply import ERROR_EVENT, Reply, error_message

STREAM_FIELDS = {
    "stream": True,
    # A running token count lets us time chunks of several tokens, and gives a cancelled request an
    # exact count.
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
}
IGNORE_EOS = "ignore_eos"  # This field makes a reply run to its token limit.
RUNNING_USAGE = "stream_options.continuous_usage_stats"

_MAX_TOKENS_PER_STEP = 16
_MAX_CHARS_PER_TOKEN = 8  # on average

Count = Annotated[int, msgspec.Meta(ge=0, le=2**31)]


class _Function(msgspec.Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _ToolCall(msgspec.Struct, gc=False):
    function: _Function | None = None
    custom: Any = None


class _ContentPart(msgspec.Struct, gc=False):
    text: str | None = None
    thinking: "str | list[_ContentPart] | None" = None


class _Delta(msgspec.Struct, gc=False):
    """These are the fields that `traces.chat.output` reads, spelled out for fast decoding."""

    content: str | list[_ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    reasoning_text: Any = None
    reasoning_details: Any = None
    thinking: Any = None
    thinking_blocks: Any = None
    tool_calls: list[_ToolCall] | None = None
    refusal: Any = None
    function_call: Any = None
    audio: Any = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: Count | None = None


class _CompletionDetails(msgspec.Struct, gc=False):
    reasoning_tokens: Count | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    completion_tokens_details: _CompletionDetails | None = None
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


_DECODER = msgspec.json.Decoder(_Chunk, strict=False)


def _text_of(parts: str | list[_ContentPart] | None) -> str:
    return parts if isinstance(parts, str) else "".join(part.text or "" for part in parts or ())


class OpenAiReply(Reply):
    LAST_EVENT = "[DONE]"
    _has_reasoning_text = False

    def on_event(self, data: bytes, arrived_ns: int) -> None:
        if data == b"[DONE]":
            self.done_ns = arrived_ns
            return
        if (chunk := self.decode(_DECODER, data)) is None:
            return
        if chunk.error is not None or chunk.object == "error":
            return self.fail(ERROR_EVENT, error_message(data))
        chars = self._on_choice(chunk.choices[0], arrived_ns) if chunk.choices else 0
        tokens = None
        if (usage := chunk.usage) and (tokens := usage.completion_tokens) is not None:
            self.prompt_tokens = usage.prompt_tokens or None  # Some gateways send 0 for unknown.
            if usage.prompt_tokens_details:
                self.cached_tokens = usage.prompt_tokens_details.cached_tokens
            has_surplus = (usage.total_tokens or 0) > (usage.prompt_tokens or 0) + tokens
            if has_surplus or usage.completion_tokens_details:
                tokens += self._uncounted_reasoning(usage, tokens)
        self.add_output(chars, tokens, arrived_ns)
        if chunk.sglext is not None:
            self._on_extension(chunk.sglext)

    def _uncounted_reasoning(self, usage: _Usage, counted: int) -> int:
        """Record and return the reasoning tokens that `completion_tokens` leaves out."""
        observed = self.observed
        details = usage.completion_tokens_details
        reasoning = (details.reasoning_tokens or 0) if details else 0
        surplus = (usage.total_tokens or 0) - (usage.prompt_tokens or 0) - counted
        uncounted = 0
        # SGLang may count up to one step of reasoning beyond the limit that cut the reply off.
        if reasoning and (surplus >= reasoning or reasoning > counted + _MAX_TOKENS_PER_STEP):
            uncounted = reasoning
        elif (
            not reasoning and usage.prompt_tokens and surplus > 0 and surplus != self.cached_tokens
        ):
            # Only the total includes these tokens. They may belong to the prompt, so they count as
            # output only if the streamed text shows them.
            text_exceeds_count = (
                max(observed.chunks, observed.text_chars / _MAX_CHARS_PER_TOKEN) > counted
            )
            if self._has_reasoning_text and text_exceeds_count and surplus <= observed.text_chars:
                uncounted = surplus
            observed.surplus_tokens = surplus - uncounted
        observed.uncounted_reasoning_tokens = uncounted
        observed.hidden_tokens = 0 if self._has_reasoning_text else reasoning
        return uncounted

    def _on_choice(self, choice: _Choice, arrived_ns: int) -> int:
        """Return the characters of content, reasoning and tool-call text in the choice."""
        if choice.finish_reason:
            self.observed.finished_ns = arrived_ns
            self.set_finish_reason(choice.finish_reason)
        delta = choice.delta
        answer = (choice.text if delta is None else delta.content) or ""
        thinking = ""
        if not isinstance(answer, str):  # Mistral sends a list of content parts.
            thinking = "".join([_text_of(part.thinking) for part in answer])
            answer = _text_of(answer)
        if self.texts is not None:
            self.texts.append(answer)
        text = answer
        if delta is not None:
            reasoning = (
                delta.reasoning_content
                or delta.reasoning
                or delta.reasoning_text
                or delta.reasoning_details
                or delta.thinking
                or delta.thinking_blocks
                or thinking
            )
            if reasoning and (reasoning := generated_text(reasoning)):
                text += reasoning
                self._has_reasoning_text = True
            for call in delta.tool_calls or ():
                if call.function:
                    text += (call.function.name or "") + str(call.function.arguments or "")
                elif call.custom:
                    text += generated_text(call.custom)
            if not text:
                text = generated_text(delta.refusal or delta.function_call or delta.audio)
        if not text.isascii():
            self.observed.extra_utf8_bytes += len(text.encode(errors="surrogatepass")) - len(text)
        return len(text)

    def _on_extension(self, extension: _Extension) -> None:
        if tiers := extension.cached_tokens_details:
            self.cached_by_tier = {
                tier: tokens
                for tier, tokens in tiers.items()
                if tier.isidentifier() and type(tokens) is int and 0 <= tokens <= 2**31
            }
        if extension.spec_tokens_details:
            self.verify_steps = extension.spec_tokens_details.spec_verify_ct
