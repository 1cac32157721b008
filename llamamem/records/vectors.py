"""Embeddings as the store keeps them: a byte for each dimension, in MessagePack."""

import zlib
from collections.abc import Collection, Iterable
from hashlib import blake2b

import msgspec

from llamamem.errors import StoreError

# This many are stored one by one: an item of half a database page leaves much of the page empty.
FEW_VECTORS = 4


class StoredVector(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The embedding of one passage."""

    # The `text_key` of the passage's text.
    text: int
    # The `source_key` of the message, summary or fact that holds the passage.
    source: int
    # Signed bytes. Only their direction counts, so no scale is kept.
    values: bytes


class VectorBatch(msgspec.Struct, frozen=True, array_like=True):
    """Vectors that one model made."""

    # The model's fingerprint.
    model: bytes
    vectors: list[StoredVector]


_decoder = msgspec.msgpack.Decoder(VectorBatch)


def text_key(text: str) -> int:
    """Stands for a text, so that one that is said twice is embedded once."""
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def source_key(source_id: str) -> int:
    """Stands for a record's id. If two share a key, one is at worst embedded again."""
    return zlib.crc32(source_id.encode())


def packed(model: bytes, vectors: list[StoredVector]) -> list[bytes]:
    """The items that store these vectors of one model."""
    batches = [[it] for it in vectors] if len(vectors) <= FEW_VECTORS else [vectors]
    return [msgspec.msgpack.encode(VectorBatch(model, batch)) for batch in batches]


def unpack(item: bytes) -> VectorBatch:
    """The batch in one stored item."""
    try:
        return _decoder.decode(item)
    except msgspec.DecodeError as error:
        raise StoreError(f"stored vectors are damaged ({error}); `reindex` mends them") from None


def without_sources(items: Iterable[bytes], source_ids: Collection[str]) -> list[bytes]:
    """Packed batches, less the vectors of those records."""
    gone, kept = set(map(source_key, source_ids)), []
    for batch in map(unpack, items):
        vectors = [vector for vector in batch.vectors if vector.source not in gone]
        kept += packed(batch.model, vectors)
    return kept
