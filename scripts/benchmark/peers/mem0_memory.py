"""Mem0 on its default embedded Qdrant, with the embedding model file that llamamem uses."""

from importlib.resources import files
from importlib.util import find_spec
from typing import Any

import numpy as np
from fastembed import SparseTextEmbedding
from mem0 import Memory

from llamamem.config.schema import EmbeddingConfig
from llamamem.recall.local_model import LocalEmbedder
from scripts.benchmark.bench import Bench

# Mem0's BM25 would download a list of stop words. LlamaIndex ships NLTK's.
_STOP_WORDS = files("llama_index.core") / "_static/nltk_cache/corpora/stopwords/english"
# With no punctuation, so that both give the model the same text.
_PROBE = "Is the broken kitchen window covered"


def open_mem0(bench: Bench, model_url: str, with_bm25: bool) -> Any:
    if find_spec("spacy"):
        raise RuntimeError("with spaCy installed, Mem0 downloads a model: run this without spaCy")
    embedding = EmbeddingConfig()
    ours = LocalEmbedder(embedding.model).query(_PROBE)  # Also makes the model known to fastembed.
    folder = bench.folder / f"mem0-{'bm25' if with_bm25 else 'dense'}"
    folder.mkdir()
    vectors = {"path": str(folder / "qdrant"), "embedding_model_dims": len(ours)}
    llm = {"api_key": "none", "openai_base_url": model_url}
    memory = Memory.from_config(
        {
            "embedder": {"provider": "fastembed", "config": {"model": embedding.model}},
            "vector_store": {"provider": "qdrant", "config": vectors},
            "llm": {"provider": "openai", "config": llm},
            "history_db_path": str(folder / "history.db"),
        }
    )
    bench.callback(memory.vector_store.client.close)
    bench.callback(memory.close)
    if not np.allclose(memory.embedding_model.embed(_PROBE), ours, atol=1e-4):
        raise RuntimeError("Mem0 and llamamem loaded different embedding models")
    # Mem0 has no setting for either of these.
    if with_bm25:
        stop_words = set(_STOP_WORDS.read_text().split())
        memory.vector_store._bm25_encoder = SparseTextEmbedding(
            "Qdrant/bm25", specific_model_path=str(folder), stopwords=stop_words
        )
    else:
        memory.vector_store._has_bm25_slot = False
    return memory
