"""An embedding model that needs no download."""

import re
import zlib

from llama_index.core.base.embeddings.base import BaseEmbedding


class KeywordEmbedding(BaseEmbedding):
    """Texts are close when their words start alike. It knows no synonyms."""

    model_name: str = "keywords"
    size: int = 256

    def _get_text_embedding(self, text: str) -> list[float]:
        vector = [0.001] * self.size  # A text without words still needs a direction.
        for word in re.findall(r"\w+", text.casefold()):
            vector[zlib.crc32(word[:5].encode()) % self.size] += 1
        return vector

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._get_text_embedding(query)

    async def _aget_query_embedding(self, query: str) -> list[float]:
        return self._get_text_embedding(query)
