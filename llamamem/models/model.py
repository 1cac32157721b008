"""A language model that is built on first use, since OpenAI's client takes seconds to import."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

from llama_index.core.llms import LLM

from llamamem.errors import LlamaMemError, ModelError

_HINTS = {
    401: "; check the key: llm.api_key, or a variable such as OPENAI_API_KEY",
    404: "; check llm.model and llm.base_url",
}


class Model:
    def __init__(
        self,
        build: Callable[[], LLM] | None,
        name: str = "the model",
        secrets: Sequence[str] = (),
        why_unset: str = "",
    ) -> None:
        self._build, self._name, self._why_unset = build, name, why_unset
        self._secrets = [secret for secret in secrets if len(secret) > 3]

    @classmethod
    def of(cls, llm: LLM) -> Model:
        api_key = getattr(llm, "api_key", None)
        return cls(lambda: llm, type(llm).__name__, [api_key] if isinstance(api_key, str) else [])

    @property
    def is_set(self) -> bool:
        return self._build is not None

    @cached_property
    def llm(self) -> LLM:
        if self._build is None:
            raise ModelError("no language model is set", self._why_unset)
        return self._build()

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Turn whatever a provider raises into a `ModelError`."""
        try:
            yield
        except LlamaMemError:
            raise
        except Exception as error:
            status = getattr(error, "status_code", None)
            cause = f"HTTP {status}" if status else type(error).__name__
            summary = f"the call to {self._name} failed ({cause}{_HINTS.get(status or 0, '')})"
            detail = "" if status == 401 else str(error)  # Servers echo a key that they refuse.
            for secret in self._secrets:
                detail = detail.replace(secret, "***")
            is_clean = detail == str(error)
            failure = ModelError(summary, detail[:500], status, timed_out="Timeout" in cause)
            raise failure from (error if is_clean else None)
