"""Text to unit vectors, by a local fastembed model or by any LlamaIndex embedding model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np
from llama_index.core.base.embeddings.base import BaseEmbedding

from llamamem.errors import LlamaMemError, RecallError
from llamamem.recall.index.contract import Fingerprint
from llamamem.recall.keywords import KEYWORDS_VERSION
from llamamem.runtime.threads import in_thread

# Within what embedding services accept. Keywords still cover the whole text.
MAX_CHARS = 4000
PROBE = "On 3 May, Mira asked whether her insurance would cover the broken kitchen window."


class TooSlow(RecallError):
    """The wait ended, but the work goes on."""


def within[T](seconds: float | None, work: Callable[[], T], what: str) -> T:
    if seconds is None:
        return work()
    outcome = in_thread(work)
    if not wait([outcome], seconds).done:
        raise TooSlow(f"{what} took more than {seconds:g} s (recall.timeout)")
    return outcome.result()


class Embedder(ABC):
    """Safe to call from many threads. Raises `RecallError`."""

    def __init__(self, name: str, batch_size: int) -> None:
        self.name, self.batch_size = name, batch_size
        self._fingerprint: Fingerprint | None = None

    def load(self) -> None:  # noqa: B027
        """Get ready, however long that takes. Embedding does it too."""

    def fingerprint(self) -> Fingerprint:
        if self._fingerprint is None:
            (probe,) = self._checked(lambda: self._embed_texts([PROBE]), 1, None)
            name = f"{self.name}, keywords {KEYWORDS_VERSION}"
            self._fingerprint = self._fingerprint or Fingerprint(name, probe)
        return self._fingerprint

    def texts(self, texts: Sequence[str]) -> list[list[float]]:
        short = [text[:MAX_CHARS] for text in texts]
        return self._checked(lambda: self._embed_texts(short), len(short), self.fingerprint().size)

    def query(self, text: str, timeout: float | None = None) -> list[float]:
        size = self.fingerprint().size
        return self._checked(lambda: [self._embed_query(text[:MAX_CHARS], timeout)], 1, size)[0]

    @abstractmethod
    def _embed_texts(self, texts: list[str]) -> Sequence[Any]: ...

    @abstractmethod
    def _embed_query(self, text: str, timeout: float | None) -> Any: ...

    def _checked(
        self, embed: Callable[[], Sequence[Any]], count: int, size: int | None
    ) -> list[list[float]]:
        model = f"the embedding model {self.name}"
        try:
            vectors = embed()
        except LlamaMemError:
            raise
        except Exception as error:  # Its message may quote the text or a key.
            status = getattr(error, "status_code", None)
            cause = type(error).__name__ + (f" {status}" if isinstance(status, int) else "")
            raise RecallError(f"{model} failed: {cause}") from None
        try:
            matrix = np.array(vectors, np.float64).reshape(count, size or -1)
        except ValueError, TypeError:
            matrix = np.empty((0, 0))
        if not matrix.size or len(vectors) != count:
            raise RecallError(f"{model} gave vectors of the wrong size or number")
        lengths = np.linalg.norm(matrix, axis=1, keepdims=True)
        if not np.isfinite(lengths).all():
            raise RecallError(f"{model} gave a vector that holds NaN or infinity")
        units: list[list[float]] = (matrix / np.where(lengths, lengths, 1)).tolist()
        return units


class LlamaIndexEmbedder(Embedder):
    def __init__(self, model: BaseEmbedding) -> None:
        name = f"{type(model).__name__}({model.model_name})"
        super().__init__(name, max(model.embed_batch_size, 32))
        self._model = model

    def _embed_texts(self, texts: list[str]) -> Sequence[Any]:
        return self._model.get_text_embedding_batch(texts)

    def _embed_query(self, text: str, timeout: float | None) -> Any:
        return within(timeout, lambda: self._model.get_query_embedding(text), "embedding")
