"""Turns text into vectors: what all embedders share, and the one for LlamaIndex models."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from hashlib import blake2b, shake_128
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from llamamem.errors import LlamaMemError, RecallError
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.pools import ThreadPool

if TYPE_CHECKING:
    from llama_index.core.base.embeddings.base import BaseEmbedding

type Vectors = NDArray[np.float32]

# Within what embedding services accept. Keywords still cover the whole text.
MAX_CHARS = 4000
PROBE = "On 3 May, Mira asked whether her insurance would cover the broken kitchen window."
NAME_BYTES, SKETCH_BITS = 3, 64
# One model's vectors differ a little between processors, and between calls to a service. That
# flips up to 5 bits of a sketch. Those of two models differ in about 32.
SAME_MODEL_BITS = 12
TIMED_THREADS = 8

_TIMED = ThreadPool("embedding", TIMED_THREADS)


class ModelMissing(RecallError):
    """A local model has not been downloaded yet."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"the embedding model {name} {reason}")
        self.name = name


def is_same_model(first: bytes, second: bytes) -> bool:
    """Whether vectors with these two fingerprints can be compared."""
    flipped = (int.from_bytes(first) ^ int.from_bytes(second)).bit_count()
    return first[:NAME_BYTES] == second[:NAME_BYTES] and flipped <= SAME_MODEL_BITS


def as_floats(stored: Sequence[bytes]) -> Vectors:
    """A row for each stored vector. The rows are not of unit length."""
    return np.frombuffer(b"".join(stored), np.int8).reshape(len(stored), -1).astype(np.float32)


class Embedder(ABC):
    """An embedding model. It is safe to call from many threads, and raises `RecallError`."""

    def __init__(self, name: str, batch_size: int) -> None:
        self.name, self.batch_size = name, batch_size
        self._fingerprint: bytes | None = None
        self._size = -1

    def load(self, patience: float | None = None) -> None:  # noqa: B027
        """Get ready. A download that takes over `patience` seconds raises `ModelMissing`."""

    def fingerprint(self) -> bytes:
        """A hash of the model's name and size, then a sketch of its vector for a fixed text.

        The sketch tells two models of one name apart. Compare with `is_same_model`.
        """
        if self._fingerprint is None:
            (probe,) = self._checked(lambda: self._embed_texts([PROBE]), 1)
            name = blake2b(f"{self._identity()} {len(probe)}".encode(), digest_size=NAME_BYTES)
            planes = np.frombuffer(shake_128().digest(SKETCH_BITS * len(probe)), np.int8) + 0.5
            sketch = np.packbits(planes.reshape(SKETCH_BITS, -1) @ probe > 0).tobytes()
            self._size = len(probe)
            self._fingerprint = self._fingerprint or name.digest() + sketch
        return self._fingerprint

    def texts(self, texts: Sequence[str]) -> list[bytes]:
        """Each text's vector as it is stored: signed bytes, with the largest at 127."""
        self.fingerprint()
        short = [text[:MAX_CHARS] for text in texts]
        vectors = self._checked(lambda: self._embed_texts(short), len(short))
        largest = np.abs(vectors).max(axis=1, keepdims=True)
        scaled = np.rint(vectors * 127 / np.where(largest, largest, 1)).astype(np.int8)
        return [row.tobytes() for row in scaled]

    def query(self, text: str) -> Vectors:
        """A question's vector."""
        self.fingerprint()
        vector: Vectors = self._checked(lambda: [self._embed_query(text[:MAX_CHARS])], 1)[0]
        return vector

    def _identity(self) -> str:
        return self.name

    @abstractmethod
    def _embed_texts(self, texts: list[str]) -> Sequence[Any]: ...

    @abstractmethod
    def _embed_query(self, text: str) -> Any: ...

    def _checked(self, embed: Callable[[], Sequence[Any]], count: int) -> Vectors:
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
            matrix = np.array(vectors, np.float32).reshape(count, self._size)
        except ValueError, TypeError:
            matrix = np.empty((0, 0), np.float32)
        if not matrix.size or len(vectors) != count:
            raise RecallError(f"{model} gave vectors of the wrong size or number")
        if not np.isfinite(matrix).all():
            raise RecallError(f"{model} gave a vector that holds NaN or infinity")
        return matrix


class LlamaIndexEmbedder(Embedder):
    """Any LlamaIndex embedding model. It may be a remote service, so replies time their calls."""

    def __init__(self, model: BaseEmbedding) -> None:
        name = f"{type(model).__name__}({model.model_name})"
        super().__init__(name, max(model.embed_batch_size, 32))
        self._model = model

    def _embed_texts(self, texts: list[str]) -> Sequence[Any]:
        return self._model.get_text_embedding_batch(texts)

    def _embed_query(self, text: str) -> Any:
        return self._model.get_query_embedding(text)


class TimedCalls:
    """Runs calls to a remote model on threads of their own, so that a reply can give up on one."""

    def __init__(self, patience: float, longest_queue: float) -> None:
        """A call may run for `patience` seconds, after up to `longest_queue` behind others."""
        self._patience, self._longest_queue = patience, longest_queue
        self.after_fork()
        restart_after_fork(self)

    def after_fork(self) -> None:
        """Forget the parent's calls."""
        # When each running call began.
        self._running: dict[object, float] = {}

    def start[T](self, work: Callable[[], T]) -> Callable[[], T]:
        """Begin `work`, and return a function that waits for its result.

        Work that has begun goes on when the wait for it ends.
        """
        call, give_up_at = object(), time.monotonic() + self._longest_queue

        def run() -> T:
            self._running[call] = time.monotonic()
            try:
                return work()
            finally:
                del self._running[call]

        outcome = _TIMED.submit(run)
        return lambda: self._result(call, outcome, give_up_at)

    def _result[T](self, call: object, outcome: Future[T], give_up_at: float) -> T:
        while not outcome.done():
            running, now = self._running.copy(), time.monotonic()
            if call in running:
                deadline = running[call] + self._patience
            elif len(running) == TIMED_THREADS:  # If they are all overdue, the model is down.
                deadline = min(max(running.values()) + self._patience, give_up_at)
            else:
                deadline = min(now + self._patience, give_up_at)
            if deadline > now:
                wait([outcome], deadline - now)
            elif outcome.cancel() or call in running or call in self._running:
                raise RecallError(f"embedding took over {self._patience:g} s (recall.wait)")
        return outcome.result()
