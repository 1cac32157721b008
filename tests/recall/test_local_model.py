"""The default embedding model, for real."""

import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

from llamamem.config.schema import EmbeddingConfig
from llamamem.errors import RecallError
from llamamem.recall import local_model
from llamamem.recall.local_model import LocalEmbedder

TEXTS = ["I'm trying to save $20k for a down payment", "My cat has fleas", "It rained", "Hi"]


@pytest.fixture
def embedder():
    embedder = LocalEmbedder()
    embedder.load()
    return embedder


def test_meaning_is_found_with_no_shared_word(embedder):
    scores = np.array(embedder.texts(TEXTS)) @ embedder.query("Can we afford the house yet?")
    assert scores.argmax() == 0


def test_a_vector_does_not_depend_on_its_batch(embedder):
    assert embedder.texts(TEXTS) == [embedder.texts([text])[0] for text in TEXTS]


def test_punctuation_around_words_is_not_embedded(embedder):
    marked, plain = '**Note:** the "roof" costs $1,250.50.', "Note the roof costs $1,250.50"
    assert embedder.texts([marked]) == embedder.texts([plain]) == [embedder.query(marked)]
    assert embedder.query("It is covered?") != embedder.query("It is covered")
    assert embedder.query("...") != embedder.query("!!!")


def test_a_question_is_not_embedded_again_when_it_is_stored(embedder, monkeypatch):
    expected = embedder.texts(TEXTS[:1])
    embedder.query(TEXTS[0])
    monkeypatch.setattr("fastembed.TextEmbedding.passage_embed", None)
    assert embedder.texts(TEXTS[:1]) == expected


def test_a_cached_model_loads_without_the_network(embedder, monkeypatch):
    calls = []
    monkeypatch.setattr("socket.getaddrinfo", lambda *address, **_: calls.append(address))
    monkeypatch.setattr(local_model, "_models", local_model._Models())
    assert len(embedder.query("hello")) == 384
    assert calls == []


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_forked_child_embeds_alike(embedder):
    expected = embedder.texts(TEXTS)

    def check():
        assert embedder.texts(TEXTS) == expected

    child = multiprocessing.get_context("fork").Process(target=check, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


FORK_WHILE_LOADING = """
import os, signal, sys, threading, time
from llamamem.recall.local_model import LocalEmbedder
import llamamem.recall.index.embedded
embedder = LocalEmbedder()
threading.Thread(target=embedder.load).start()
while "fastembed" not in sys.modules:
    time.sleep(0.001)
if os.fork() == 0:
    signal.alarm(60)
    print(len(embedder.query("hello")), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_a_child_forked_while_the_model_loads_does_not_hang(embedder):
    command = [sys.executable, "-c", FORK_WHILE_LOADING]
    assert subprocess.check_output(command, text=True, timeout=180) == "384\n"


def test_an_unknown_model_is_named():
    with pytest.raises(RecallError, match=r"no/such-model .* fastembed has no such model"):
        LocalEmbedder(EmbeddingConfig(model="no/such-model")).load()


def test_a_failed_download_is_explained_and_not_repeated_at_once(tmp_path, monkeypatch):
    from fastembed import TextEmbedding

    attempts = []

    def download(repository, *, local_files_only=False, **options):
        attempts.extend([] if local_files_only else [repository])
        raise OSError

    monkeypatch.setattr(TextEmbedding, "download_files_from_huggingface", download)
    monkeypatch.setenv("FASTEMBED_CACHE_PATH", str(tmp_path))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    config = EmbeddingConfig(model=name)
    for _ in range(2):
        with pytest.raises(RecallError, match="could not be downloaded from Hugging Face"):
            LocalEmbedder(config).load()
    assert len(attempts) == 1
