"""The default embedding model, for real."""

import multiprocessing
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from llamamem.errors import RecallError
from llamamem.recall import local_model
from llamamem.recall.embedding import as_floats
from llamamem.recall.local_model import DEFAULT_MODEL, LocalEmbedder

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
GERMAN = "Ich habe eine neue Wohnung in der Stadt, und die Miete ist nicht hoch"
TEXTS = ["I'm trying to save $20k for a down payment", "My cat has fleas", "It rained", "Hi"]


def unit(stored):
    vectors = as_floats(stored)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@pytest.fixture
def embedder():
    embedder = LocalEmbedder()
    embedder.load()
    return embedder


def test_meaning_is_found_with_no_shared_word(embedder):
    scores = unit(embedder.texts(TEXTS)) @ embedder.query("Can we afford the house yet?")
    assert scores.argmax() == 0


def test_a_stored_vector_loses_almost_nothing(embedder):
    stored = unit(embedder.texts(TEXTS))
    assert all(row @ embedder.query(text) > 0.9995 for row, text in zip(stored, TEXTS, strict=True))


def test_a_vector_does_not_depend_on_its_batch(embedder):
    texts = [f"{text} {n}" for text in TEXTS for n in range(5)]  # Enough for two threads.
    assert embedder.texts(texts) == [embedder.texts([text])[0] for text in texts]


def test_punctuation_around_words_is_not_embedded(embedder):
    marked, plain = '**Note:** the "roof" costs $1,250.50.', "Note the roof costs $1,250.50"
    assert embedder.texts([marked]) == embedder.texts([plain])
    assert embedder.texts(["It is covered?"]) != embedder.texts(["It is covered"])
    assert embedder.texts(["..."]) != embedder.texts(["!!!"])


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
        LocalEmbedder("no/such-model").load()


@pytest.fixture
def model_folder(embedder, tmp_path):
    """The default model's files, in a folder of the user's."""
    return shutil.copytree(local_model._folder_of(DEFAULT_MODEL), tmp_path / "my-model")


def test_a_folder_with_an_onnx_model_is_a_model(open_rig, model_folder, tmp_path):
    rig = open_rig(model=None, embedding={"model": str(model_folder)})
    rig.say("ann", "s", *TEXTS)
    assert rig.find("ann", "Can we afford the house yet?", 1) == TEXTS[:1]
    with pytest.raises(RecallError, match=r"that folder has none of onnx/model_quantized\.onnx"):
        LocalEmbedder(str(tmp_path)).load()


@pytest.fixture
def hub(model_folder, tmp_path, monkeypatch):
    """Takes Hugging Face's place, and serves the default model's files under any name."""

    def download(repository, file, cache_dir):
        download.files.append(file)
        assert download.is_up.wait(60)
        if download.error:
            raise download.error
        root = tmp_path / "cache" / f"models--{repository.replace('/', '--')}"
        for folder in ("refs", "snapshots/1"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "refs/main").write_text("1")
        source = "onnx/model_quantized.onnx" if file.endswith(".onnx") else file
        shutil.copy(model_folder / source, root / "snapshots/1" / file)

    download.files, download.is_up, download.error = [], threading.Event(), None
    models = local_model._Models()
    models.get(DEFAULT_MODEL)
    monkeypatch.setattr(local_model, "_models", models)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setenv("FASTEMBED_CACHE_PATH", str(tmp_path / "cache"))
    yield download
    download.is_up.set()


@pytest.mark.filterwarnings("ignore:The model .* now uses mean pooling")
def test_another_language_gets_keywords_until_its_model_has_been_fetched(open_rig, hub):
    rig = open_rig(model=None, wait=0.01)
    rig.say("ann", "s", *TEXTS)
    rig.recall.flush()
    assert hub.files == []
    rig.say("jan", "s", GERMAN)
    early = rig.ask("jan", "Wie hoch ist meine Miete?")
    assert GERMAN in early.text
    assert "still being downloaded" in early.warnings[0]
    assert rig.ask("ann", "Can we afford the house yet?").warnings == ()
    hub.is_up.set()
    rig.recall.flush()
    assert rig.ask("jan", "Wie hoch ist meine Miete?").warnings == ()
    assert not np.isnan(rig.scores("jan", "Miete")[0]).any()
    models = [rig.recall.inspect(it, lambda source: source.model) for it in ("ann", "jan")]
    assert models == [DEFAULT_MODEL, MULTILINGUAL]


def test_a_failed_download_is_explained_and_leaves_keywords(open_rig, hub):
    hub.error = OSError()
    hub.is_up.set()
    rig = open_rig(model=None)
    rig.say("jan", "s", GERMAN)
    rig.recall.flush()
    assert "could not be downloaded from Hugging Face" in rig.recall.status().error
    assert rig.find("jan", "Miete") == [GERMAN]
    assert len(hub.files) == 1


def test_a_user_who_changes_language_changes_model(open_rig, model_folder):
    rig = open_rig(model=None, embedding={"multilingual_model": str(model_folder)})
    rig.say("jan", "s", TEXTS[0])
    assert rig.recall.inspect("jan", lambda source: source.model) == DEFAULT_MODEL
    rig.say("jan", "s", GERMAN)
    assert rig.recall.inspect("jan", lambda source: source.model) == str(model_folder)
    assert not np.isnan(rig.scores("jan", "Miete")[0]).any()
