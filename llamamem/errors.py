"""Every error that llamamem raises on purpose. None holds a secret."""


class LlamaMemError(Exception):
    """The root of our errors."""


class ConfigError(LlamaMemError, ValueError):
    """The config, or an object given in its place, cannot be used."""


class InputError(LlamaMemError, ValueError):
    """A message, id, file or argument cannot be used. Nothing was changed."""


class StoreError(LlamaMemError):
    """The chat store is down, full, read-only, damaged or too new."""


class ModelError(LlamaMemError):
    """No language model is set, or its call failed.

    `status` is the HTTP status, and `retry_after` the seconds that the provider asks us to wait.
    """

    def __init__(
        self,
        summary: str,
        detail: str = "",
        status: int | None = None,
        timed_out: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(f"{summary}: {detail}" if detail else summary)
        # The provider's detail may quote the prompt, so logs get the summary alone.
        self.summary, self.status, self.timed_out = summary, status, timed_out
        self.retry_after = retry_after


class RecallError(LlamaMemError):
    """The vector index or the embedding model failed."""


class ErasedError(LlamaMemError):
    """The session was erased while a turn was under way, so the turn was not stored."""
