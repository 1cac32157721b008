"""Embedding on this machine, through fastembed. A process loads each model once."""

import os
import threading
import time
from collections.abc import Sequence
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

# Its fork hook blocks the loading of a model. Hooks run newest first, so it must precede ours.
from filelock import FileLock  # noqa: F401
from platformdirs import user_cache_path

from llamamem.config.schema import EmbeddingConfig
from llamamem.errors import RecallError
from llamamem.recall.embedding import Embedder
from llamamem.runtime.cache import Cache
from llamamem.runtime.forking import restart_after_fork
from llamamem.runtime.threads import in_thread

if TYPE_CHECKING:
    from fastembed import TextEmbedding

DEFAULT_MODEL = EmbeddingConfig().model
RETRY_SECONDS = 30
FORK_WAIT_SECONDS = 30
THREADS = min(os.cpu_count() or 1, 8)
TEXTS_PER_THREAD = 64
RECENT_QUESTIONS = 1000
# The default model spends a tenth of its time on these, and recalls no worse without them.
_MARKS = '.,!;:"\u201c\u201d*#`()[]_-'


class LocalEmbedder(Embedder):
    def __init__(self, config: EmbeddingConfig) -> None:
        super().__init__(config.model, THREADS * TEXTS_PER_THREAD)
        # A question is soon stored, and the default model embeds it just as it embeds a passage.
        self._questions: Cache[bytes, Any] = Cache(RECENT_QUESTIONS)

    def load(self) -> None:
        self._model()

    def _model(self) -> TextEmbedding:
        return _models.get(self.name)

    def _embed_texts(self, texts: list[str]) -> Sequence[Any]:
        model = self._model()

        # An int8 model scales each batch as a whole, so a text's vector would depend on its
        # neighbours. One at a time is exact, and with no padding it is no slower.
        def embed(text: str) -> Any:
            if (known := self._questions.get(_digest(text))) is not None:
                return known
            return next(iter(model.passage_embed([self._as_input(text)])))

        def embed_the_rest() -> dict[str, Any]:
            return {text: embed(text) for text in rest}

        rest = iter(sorted(texts, key=len, reverse=True))  # So that the threads end together.
        others = [in_thread(embed_the_rest) for _ in range(min(THREADS, len(texts)) - 1)]
        vectors = embed_the_rest()
        for other in others:
            vectors |= other.result()
        return [vectors[text] for text in texts]

    def _embed_query(self, text: str, timeout: float | None) -> Any:
        vector = next(iter(self._model().query_embed(self._as_input(text))))
        if self.name == DEFAULT_MODEL:
            self._questions.put(_digest(text), vector)
        return vector

    def _as_input(self, text: str) -> str:
        if self.name != DEFAULT_MODEL:
            return text
        return " ".join([word.strip(_MARKS) for word in text.split()]).strip() or text


def _digest(text: str) -> bytes:
    return blake2b(text.encode(), digest_size=16).digest()


class _Models:
    def __init__(self) -> None:
        self._loaded: dict[str, TextEmbedding] = {}
        self._failed: dict[str, tuple[float, str]] = {}
        self._lock = threading.Lock()
        self._inherited: list[TextEmbedding] = []
        restart_after_fork(self)

    def before_fork(self) -> None:
        """A child forked during another thread's import would wait for that import for ever."""
        if self._lock.acquire(timeout=FORK_WAIT_SECONDS):
            self._lock.release()

    def after_fork(self) -> None:
        # A thread of the parent may have held a model's locks, so neither use nor free it.
        self._inherited += self._loaded.values()
        self._loaded, self._lock = {}, threading.Lock()

    def get(self, name: str) -> TextEmbedding:
        if model := self._loaded.get(name):
            return model
        with self._lock:
            retry_at, reason = self._failed.get(name, (0, ""))
            if time.monotonic() < retry_at:
                raise RecallError(reason)
            try:
                return self._loaded.get(name) or self._loaded.setdefault(name, _load(name))
            except Exception as error:
                reason = f"the embedding model {name} could not be loaded: {error}"
                self._failed[name] = time.monotonic() + RETRY_SECONDS, reason
                raise RecallError(reason) from None


_models = _Models()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_models.before_fork)


def _load(name: str) -> TextEmbedding:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    def descriptions() -> dict[str, Any]:
        return {model.model.lower(): model for model in TextEmbedding._list_supported_models()}

    if DEFAULT_MODEL.lower() not in descriptions():
        source, int8 = ModelSource(hf=DEFAULT_MODEL), "onnx/model_quantized.onnx"
        TextEmbedding.add_custom_model(DEFAULT_MODEL, PoolingType.MEAN, True, source, 384, int8)
    if (description := descriptions().get(name.lower())) is None:
        raise ValueError("fastembed has no such model. For any other, set recall.embedding.class")
    # fastembed's own default is the temporary folder, which a restart empties.
    cache = str(os.environ.get("FASTEMBED_CACHE_PATH") or user_cache_path("llamamem") / "models")
    try:
        # Left to itself, fastembed retries a failed download for twelve seconds.
        path = TextEmbedding.download_model(description, cache, retries=1)
    except ValueError:
        raise ValueError(
            f"it is not in {cache}, and could not be downloaded from Hugging Face"
        ) from None
    # Callers bring the threads: onnxruntime's own would spin between texts.
    return TextEmbedding(name, cache, threads=1, specific_model_path=str(path))
