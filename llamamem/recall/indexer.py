"""Embeds the text that has no vector yet, and puts the vectors in the store for every process."""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from itertools import islice
from typing import TYPE_CHECKING

from llamamem.config.schema import EmbeddingConfig
from llamamem.recall.embedding import Embedder, LlamaIndexEmbedder
from llamamem.recall.history import History
from llamamem.recall.local_model import DEFAULT_MODEL, LocalEmbedder
from llamamem.repository.core import Repository
from llamamem.repository.leases import Leases
from llamamem.repository.retrying import until_committed
from llamamem.runtime.tracing import span

if TYPE_CHECKING:
    from llama_index.core.base.embeddings.base import BaseEmbedding

# A local model embeds this many passages in about a tenth of a second.
SMALL_BACKLOG = 64
POLL_SECONDS = 0.02

# Picks the text keys of the pending passages that a caller wants, most urgent first.
type WantedTexts = Callable[[History], Iterable[int]]


def newest_first(history: History) -> Iterable[int]:
    """Wants every pending passage."""
    return reversed(history.pending)


class Indexer:
    """Chooses each user's embedding model, and embeds each of their texts once."""

    def __init__(
        self,
        repository: Repository,
        leases: Leases,
        config: EmbeddingConfig,
        embed_model: BaseEmbedding | None,
    ) -> None:
        self._repository, self._leases = repository, leases
        self.is_local, self.is_closed = embed_model is None, False
        self.main = LlamaIndexEmbedder(embed_model) if embed_model else LocalEmbedder(config.model)
        other = self.main.name == DEFAULT_MODEL and config.multilingual_model
        self._multilingual = LocalEmbedder(other) if other else self.main
        self.model_names = [self.main.name, self._multilingual.name]

    def embedder_for(self, history: History) -> Embedder:
        """The model that can read this user's language. Hold the history's lock."""
        return self.main if history.table.is_english else self._multilingual

    def catch_up(
        self,
        history: History,
        embedder: Embedder,
        wanted: WantedTexts = newest_first,
        *,
        seconds: float = math.inf,
        on_stored: Callable[[int], None] = lambda count: None,
    ) -> bool:
        """Give the wanted passages vectors. Returns False if `seconds` were not enough.

        While another thread or process is embedding for this user, it waits for their vectors.
        """
        model, deadline = embedder.fingerprint(), time.monotonic() + seconds
        lease, is_claimed = ("embedding", history.owner), False
        with ExitStack() as held:
            while True:
                with history.lock:
                    history.use_model(model)
                    if next(iter(wanted(history)), None) is None:
                        return True
                    # A lease would cost more than embedding so few twice.
                    is_cheap = self.is_local and len(history.pending) <= SMALL_BACKLOG
                if self.is_closed or time.monotonic() > deadline:
                    return False
                if not (is_claimed or is_cheap) and self._leases.try_acquire(lease):
                    held.callback(self._leases.release, lease)
                    is_claimed = True
                if is_claimed or is_cheap:
                    on_stored(self._embed_batch(history, embedder, wanted))
                else:
                    time.sleep(POLL_SECONDS)
                with history.lock:
                    history.refresh()

    def _embed_batch(self, history: History, embedder: Embedder, wanted: WantedTexts) -> int:
        model = embedder.fingerprint()
        with history.embedding, span("index") as counts:
            with history.lock:
                history.refresh()
                history.use_model(model)
                keys = list(islice(wanted(history), embedder.batch_size))
                vectors = {key: history.reusable[key] for key in keys if key in history.reusable}
                texts = {it: history.text(history.pending[it]) for it in keys if it not in vectors}
            if texts:
                vectors |= zip(texts, embedder.texts(list(texts.values())), strict=True)
            counts["passages"] = len(texts)

            def store() -> None:
                with history.lock:
                    history.refresh()
                    changes = history.storing(model, vectors)
                if changes:
                    self._repository.commit(history.owner, *changes, is_quiet=True)

            until_committed(store)
        return len(keys)
