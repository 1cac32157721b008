"""An engine with no language model on a real store, for tests and their subprocesses."""

import re
import time
import zlib
from datetime import UTC, datetime

import numpy as np
from llama_index.core.base.embeddings.base import BaseEmbedding
from pydantic import Field

from llamamem import create_engine
from llamamem.recall.embedding import PROBE
from llamamem.recall.query import RecallQuery
from llamamem.records.vectors import unpack
from llamamem.repository.lists import VECTOR_KINDS

SIZE = 64


def word_vector(text, seed=0):
    seeds = [[seed, zlib.crc32(word.encode())] for word in re.findall(r"\w+", text.lower())]
    vector = sum(np.random.default_rng(it).normal(size=SIZE) for it in seeds or [0])
    return (vector / np.linalg.norm(vector)).tolist()


def stored_vector(text):
    vector = np.float32(word_vector(text))
    return np.rint(vector * 127 / np.abs(vector).max()).astype(np.int8)


class Words(BaseEmbedding):
    """Texts that share words are near. It records its input, and `hook` may stall or fail it."""

    seed: int = 0
    texts: list[str] = Field(default_factory=list)
    queries: list[str] = Field(default_factory=list)
    hook: object = None

    def _get_text_embedding(self, text):
        if text != PROBE:
            self.texts.append(text)
        return self._embed(text)

    def _get_query_embedding(self, query):
        self.queries.append(query)
        return self._embed(query)

    async def _aget_query_embedding(self, query):
        return self._get_query_embedding(query)

    def _embed(self, text):
        return (self.hook and self.hook(text)) or word_vector(text, self.seed)


class Rig:
    """User ids here are plain words, which are their own owner names."""

    def __init__(self, folder, *, model=Words, index="index", postprocessors=(), **settings):
        self.model = model and model()
        self.folder = folder / index
        store = {"path": folder / "store", **settings.pop("store", {})}
        # Long enough for a loaded machine. Tests of the wait set their own.
        recall = {"path": None if "url" in settings else self.folder, "wait": 60, "timeout": 60}
        self.engine = create_engine(
            {"llm": None, "store": store, "recall": recall | settings},
            embed_model=self.model,
            postprocessors=postprocessors,
        )
        self.recall, self.logs = self.engine.recall, self.engine.logs
        self.repository, self.close = self.logs.repository, self.engine.close

    def say(self, user_id, session_id, *texts, **fields):
        messages = [{"role": "user", "content": text, **fields} for text in texts]
        self.engine.add(messages, user_id, session_id)

    def erase(self, user_id, session_id=None):
        return self.engine.erase(user_id, session_id)

    def rewind(self, user_id, session_id, count):
        self.engine.session(user_id, session_id).rewind(count)

    def ask(self, user_id, question, session_id="new", window_start=0, **fields):
        window = self.logs.log(user_id, session_id).read(window_start).messages
        fields = {"now": datetime.now(UTC), "token_limit": self.recall.token_limit, **fields}
        asked = {"owner": user_id, "session_id": session_id, "question": question}
        return self.recall.recall(
            RecallQuery(**asked, window=window, window_start=window_start, **fields)
        )

    def find(self, user_id, query, limit=100, **filters):
        return [hit.text for hit in self.recall.search(query, user_id, limit, **filters)]

    def scores(self, user_id, text):
        """The raw cosines and BM25 scores, by row."""
        return self.recall.inspect(user_id, lambda source: source.search(text, None))

    def store_holds_vector(self, user_id, text):
        lists = [it for it in self.repository.lists(user_id) if it.kind in VECTOR_KINDS]
        items = [item for it in self.repository.read_many(user_id, lists) for item in it.records]
        values = [vector.values for item in items for vector in unpack(item).vectors]
        return stored_vector(text).tobytes() in values

    def files_hold(self, data):
        """Reads only the start of each file, since the rest of these sparse files is empty."""
        for path in [path for path in self.folder.rglob("*") if path.is_file()]:
            try:
                with path.open("rb") as file:
                    if data in file.read(1 << 20):
                        return True
            except FileNotFoundError:  # A purge is under way.
                continue
        return False

    def files_hold_vector(self, text):
        vector = stored_vector(text).astype(np.float32)
        return self.files_hold((vector / np.linalg.norm(vector)).astype(np.float16)[:6].tobytes())


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
