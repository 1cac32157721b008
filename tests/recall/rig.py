"""A `Recall` on a real store, wired as the engine wires it, for tests and their subprocesses."""

import atexit
import re
import threading
import time
import zlib
from datetime import UTC, datetime

import numpy as np
from llama_index.core.base.embeddings.base import BaseEmbedding
from pydantic import Field

from llamamem.config.schema import RecallConfig
from llamamem.recall.query import RecallQuery
from llamamem.recall.service import Recall
from llamamem.records.convert import to_message
from llamamem.repository.core import Repository
from llamamem.repository.session_log import SessionLogs
from llamamem.stores.sqlite import FileStore

SIZE = 64


def word_vector(text, seed=0):
    seeds = [[seed, zlib.crc32(word.encode())] for word in re.findall(r"\w+", text.lower())]
    vector = sum(np.random.default_rng(it).normal(size=SIZE) for it in seeds or [0])
    return (vector / np.linalg.norm(vector)).tolist()


class Words(BaseEmbedding):
    """Texts that share words are near. It records its input, and `hook` may stall or fail it."""

    seed: int = 0
    texts: list[str] = Field(default_factory=list)
    queries: list[str] = Field(default_factory=list)
    hook: object = None

    def _get_text_embedding(self, text):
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
    def __init__(self, folder, *, model=Words, index="index", postprocessors=(), **config):
        self.store = FileStore(folder / "store")
        self.repository = Repository(self.store, config.pop("ttl", None))
        self.logs = SessionLogs(self.repository)
        self.model = model and model()
        self.folder = index and folder / index
        self.recall = Recall(
            self.repository,
            RecallConfig(**config),
            folder=self.folder,
            max_facts=5,
            embed_model=self.model,
            postprocessors=postprocessors,
        )
        atexit.register(self.close)

    def say(self, user_id, session_id, *texts, **fields):
        messages = [to_message({"role": "user", "content": text, **fields}) for text in texts]
        self.logs.log(user_id, session_id).append(messages)

    def erase(self, user_id, session_id=None):
        self.recall.before_removal(user_id)
        self.repository.erase(user_id, session_id)
        self.recall.after_removal(user_id)

    def rewind(self, user_id, session_id, count):
        log = self.logs.log(user_id, session_id)
        log.rewrite(log.read(-count), [])

    def ask(self, user_id, question, session_id="new", window_start=0, **fields):
        window = self.logs.log(user_id, session_id).read(window_start).messages
        fields = {"now": datetime.now(UTC), "token_limit": self.recall.token_limit, **fields}
        asked = {"owner": user_id, "session_id": session_id, "question": question}
        return self.recall.recall(
            RecallQuery(**asked, window=window, window_start=window_start, **fields)
        )

    def find(self, user_id, query, limit=100, **filters):
        return [hit.text for hit in self.recall.search(query, user_id, limit, **filters)]

    def files_hold(self, data):
        files = [path for path in self.folder.rglob("*") if path.is_file()]
        return any(data in path.read_bytes() for path in files)

    def files_hold_vector(self, text):
        return self.files_hold(np.float32(word_vector(text)).astype(np.float16).tobytes())

    def close(self):
        atexit.unregister(self.close)
        self.recall.close()
        self.store.close()


class Serialised:
    """Makes the client's local mode act as a server: safe for threads, lasting, and with 404s."""

    def __init__(self, client):
        self.client, self.lock, self.is_down = client, threading.Lock(), False

    def __getattr__(self, name):
        from qdrant_client.http.exceptions import UnexpectedResponse

        method = getattr(self.client, name)

        def call(*args, **kwargs):
            if self.is_down:
                raise ConnectionError
            with self.lock:
                try:
                    return method(*args, **kwargs)
                except ValueError as error:
                    if "not found" not in str(error):
                        raise
                    raise UnexpectedResponse(404, "Not Found", b"", None) from error

        return call

    def close(self):
        pass


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
