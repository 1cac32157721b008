"""Reads how a reply ended and what it cost, from each provider's raw response."""

from dataclasses import dataclass
from typing import Any

from llama_index.core.base.llms.types import ChatResponse

from llamamem.models.reply import TokenUsage

# The provider's reasons for ending a reply, in lower case. Any other means that it is whole.
_OUT_OF_ROOM = {
    *("length", "max_tokens", "max_output_tokens", "model_length"),
    *("model_context_window_exceeded", "incomplete", "pause_turn"),
}
_FILTERED = {
    *("content_filter", "content_filtered", "refusal", "guardrail_intervened", "safety"),
    *("recitation", "blocklist", "prohibited_content", "spii", "language", "image_safety"),
}
_FAILED = {
    *("error", "failed", "cancelled", "abort", "aborted", "insufficient_system_resource", "other"),
    *("malformed_function_call", "unexpected_tool_call", "too_many_tool_calls"),
    *("malformed_model_output", "malformed_tool_use", "missing_thought_signature"),
    "schema_enforcement_failed",
}


class ProviderError(Exception):
    """A failure that the provider reported inside a response whose HTTP status was 200."""

    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code  # Gateways give the HTTP status that the provider gave them.


@dataclass
class Outcome:
    """What the provider has said so far about a reply, apart from its content."""

    reason: str | None = None
    # The provider always gives a reason, so a stream that stops without one broke off.
    expects_reason: bool = False
    # The model's own words of refusal, which LlamaIndex drops.
    refusal: str = ""
    error: str = ""
    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0

    @property
    def is_cut(self) -> bool:
        """Whether the reply stopped before its end."""
        if self.reason is None:
            return self.expects_reason
        return self.reason in _OUT_OF_ROOM or self.reason in _FILTERED

    @property
    def is_refused(self) -> bool:
        """Whether the model declined, or the provider's filter stopped it."""
        return bool(self.refusal) or self.reason in _FILTERED

    @property
    def usage(self) -> TokenUsage:
        """The provider's counts. They are zero where it gave none."""
        return TokenUsage(self.prompt_tokens, self.completion_tokens, self.cached_tokens)

    def raise_if_failed(self) -> None:
        """Raise `ProviderError` if the provider gave up on the reply."""
        if self.error or self.reason in _FAILED:
            raise ProviderError(self.error or f"the reply ended with {self.reason!r}")

    def read(self, response: ChatResponse, is_chunk: bool) -> None:
        """Take note of a whole response, or of one chunk of a stream."""
        raw = response.raw
        if raw is None:
            return
        kind = str(_field(raw, "type"))
        choice = next(iter(_field(raw, "choices") or ()), None)
        body = _field(raw, "response") if kind.startswith("response.") else raw
        said = choice or body
        reason = (
            _field(said, "finish_reason", "stop_reason", "stopReason", "done_reason")
            or _field(_field(raw, "delta", "messageStop"), "stop_reason", "stopReason")
            or _field(_field(body, "incomplete_details"), "reason")
            or response.message.additional_kwargs.get("stop_reason")
        )
        if (status := _field(body, "status")) in ("completed", "incomplete", "failed", "cancelled"):
            reason = reason or status
        if reason:
            self.reason = str(getattr(reason, "value", reason)).lower()
        is_ollama = isinstance(raw, dict) and "done" in raw
        if is_chunk and (choice or is_ollama or kind.startswith(("content_block", "response."))):
            self.expects_reason = True
        self.refusal += _field(_field(choice, "delta", "message"), "refusal") or ""
        if kind == "response.refusal.delta":
            self.refusal += raw.delta
        elif not is_chunk:
            self.refusal = self.refusal or response.additional_kwargs.get("refusal") or ""
        if error := _field(body, "error") or (raw if kind == "error" else None):
            self.error = str(_field(error, "message") or error)
        self.count(
            _field(body, "usage", "usage_metadata")
            or _field(_field(raw, "metadata", "message"), "usage")
        )

    def count(self, usage: object) -> None:
        """Take note of a provider's token counts, under whichever names it uses."""
        if not usage:
            return
        # Anthropic and Bedrock count cached tokens apart from the prompt's; the others, within it.
        read = _field(usage, "cache_read_input_tokens", "cacheReadInputTokens") or 0
        written = _field(usage, "cache_creation_input_tokens", "cacheWriteInputTokens") or 0
        uncached = _field(usage, "input_tokens", "inputTokens") or 0
        prompt = _field(usage, "prompt_tokens", "prompt_token_count") or uncached + read + written
        details = _field(usage, "prompt_tokens_details", "input_tokens_details")
        cached = _field(details, "cached_tokens") or read
        cached = cached or _field(usage, "prompt_cache_hit_tokens", "cached_content_token_count")
        names = ("completion_tokens", "output_tokens", "outputTokens", "candidates_token_count")
        completion = (_field(usage, *names) or 0) + (_field(usage, "thoughts_token_count") or 0)
        self.prompt_tokens = max(self.prompt_tokens, prompt)
        self.completion_tokens = max(self.completion_tokens, completion)
        self.cached_tokens = max(self.cached_tokens, cached or 0)


def _field(holder: object, *names: str) -> Any:
    """The first of these fields that has a value. A raw response is a dict or an object."""
    if holder is None:
        return None
    get = holder.get if isinstance(holder, dict) else lambda name: getattr(holder, name, None)
    return next(filter(None, map(get, names)), None)
