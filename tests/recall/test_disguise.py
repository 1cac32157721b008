"""With a secret, a copy of the index cannot confirm a guessed word or sentence."""

import json

import numpy as np
import pytest

from llamamem.recall.index import edge
from llamamem.recall.index.disguise import Disguise
from llamamem.recall.keywords import document_vector
from llamamem.records.vectors import text_key
from llamamem.repository.core import Repository
from tests.recall.rig import stored_vector

SENTENCE = "my diagnosis is zygomycosis"
OTHERS = ["the kettle is red", "my diagnosis came late"]


def use_secret(monkeypatch, secret):
    monkeypatch.setattr(Repository, "secret", lambda self, owner: secret)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


@pytest.mark.parametrize("size", [7, 384, 1536])
def test_the_rotation_keeps_cosines_and_hides_even_the_set_of_values(size):
    vectors = unit(np.random.default_rng(size).normal(size=(20, size)).astype(np.float32))
    vectors[0] = np.eye(size)[0]
    disguise = Disguise("ann", b"one")
    turned = disguise.dense(vectors)
    assert turned @ turned.T == pytest.approx(vectors @ vectors.T, abs=1e-4)
    assert disguise.dense(vectors[3]) == pytest.approx(turned[3], abs=1e-5)
    assert np.abs(turned[0]).max() < 0.95
    for other in (vectors, Disguise("ann", b"two").dense(vectors)):
        assert np.abs((turned * other).sum(axis=1)).mean() < 2 / size**0.5


def test_a_secret_changes_no_score(start, monkeypatch):
    rig, scores = start(), []
    for user_id, secret in (("ann", None), ("bob", b"secret")):
        use_secret(monkeypatch, secret)
        rig.say(user_id, "s", SENTENCE, *OTHERS)
        scores.append(np.array(rig.scores(user_id, "late diagnosis")))
    assert scores[1] == pytest.approx(scores[0], abs=0.005, nan_ok=True)


@pytest.mark.parametrize("secret", [None, b"secret"])
def test_a_guess_matches_the_folder_only_without_a_secret(open_rig, monkeypatch, secret):
    use_secret(monkeypatch, secret)
    given, sparse = set(), edge.q.SparseVector
    monkeypatch.setattr(edge.q, "SparseVector", lambda *it: given.update(it[0]) or sparse(*it))
    rig = open_rig()
    rig.say("ann", "s", SENTENCE, *OTHERS)
    assert rig.find("ann", "zygomycosis", 1) == [SENTENCE]
    assert rig.files_hold_vector(SENTENCE) == (secret is None)
    assert given.isdisjoint(document_vector(SENTENCE)[0]) == (secret is not None)


@pytest.mark.parametrize("secret", [None, b"secret"])
def test_a_guess_matches_the_server_only_without_a_secret(qdrant, open_rig, monkeypatch, secret):
    use_secret(monkeypatch, secret)
    rig = open_rig(**qdrant.settings)
    rig.say("ann", "s", SENTENCE, *OTHERS)
    assert rig.find("ann", "zygomycosis", 1) == [SENTENCE]
    sent, guess = json.dumps(qdrant.requests), Disguise("ann", None)
    guesses = [guess.tenant, guess.point_id(text_key(SENTENCE)), *document_vector(SENTENCE)[0]]
    assert {str(it) in sent for it in guesses} == {secret is None}
    dense = min(it.name for it in qdrant.local.get_collections().collections)
    points = qdrant.local.scroll(dense, with_vectors=True)[0]
    cosines = unit(np.array([it.vector for it in points])) @ unit(stored_vector(SENTENCE) * 1.0)
    assert (cosines.max() > 0.6) == (secret is None)
    rig.erase("ann")
    rig.recall.purge()
    assert qdrant.counts() == [0, 0]
