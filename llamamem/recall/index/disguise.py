"""How a user's texts appear in an index: as hashes and vectors, keyed if the user has a secret."""

from hashlib import blake2b, shake_256
from uuid import UUID

import numpy as np

from llamamem.recall.embedding import Vectors
from llamamem.recall.keywords import Sparse

ROTATION_ROUNDS = 3


class Disguise:
    """With a secret, whoever has only the index cannot work out what a guessed text looks like."""

    def __init__(self, owner: str, secret: bytes | None) -> None:
        self._key = b"" if secret is None else blake2b(secret, person=b"index").digest()
        self.tenant = blake2b(owner.encode(), digest_size=16, key=self._key).hexdigest()

    def point_id(self, text_key: int) -> str:
        """The id of a text's point on a server."""
        return str(UUID(bytes=self._hash(self.tenant.encode() + text_key.to_bytes(8), 16)))

    def keywords(self, vector: Sparse) -> Sparse:
        """The same weights, under keyed hashes of the words."""
        if not self._key:
            return vector
        terms = (int.from_bytes(self._hash(term.to_bytes(4), 4)) for term in vector[0])
        weights = dict(sorted(zip(terms, vector[1], strict=True)))
        return list(weights), list(weights.values())

    def dense(self, vectors: Vectors) -> Vectors:
        """The vectors after a secret rotation, which changes no cosine.

        Each round shuffles the dimensions, flips some signs, and mixes them all by a Hartley
        transform. Unlike a random matrix, that takes no time to make and no memory to keep.
        """
        if not self._key:
            return vectors
        stream = shake_256(self._key).digest(4 * ROTATION_ROUNDS * vectors.shape[-1])
        for numbers in np.frombuffer(stream, "<u4").reshape(ROTATION_ROUNDS, -1):
            signs = np.where(numbers & 1, np.float32(1), np.float32(-1))
            shuffled = vectors[..., np.argsort(numbers, kind="stable")] * signs
            spectrum = np.fft.fft(shuffled, norm="ortho")
            vectors = np.ascontiguousarray(spectrum.real - spectrum.imag, np.float32)
        return vectors

    def _hash(self, data: bytes, size: int) -> bytes:
        return blake2b(data, digest_size=size, key=self._key).digest()
