"""Lets LlamaIndex node postprocessors reorder, rescore or drop hits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from llamamem.errors import RecallError
from llamamem.privacy.masking import without_secrets
from llamamem.recall.ranking.search_hits import Rerank
from llamamem.records.prompt_record import Hit

if TYPE_CHECKING:
    from llama_index.core.postprocessor.types import BaseNodePostprocessor
    from llama_index.core.schema import NodeWithScore


def reranker(postprocessors: Sequence[BaseNodePostprocessor]) -> Rerank | None:
    """Only order and scores are taken from them: what is recalled is always what was stored."""

    def rerank(question: str, hits: list[Hit]) -> list[Hit]:
        by_id = {f"{hit.source_id}:{hit.start}:{rank}": hit for rank, hit in enumerate(hits)}
        nodes = [_node(node_id, hit) for node_id, hit in by_id.items()]
        query = without_secrets(question)
        for postprocessor in postprocessors:
            try:
                nodes = nodes and list(postprocessor.postprocess_nodes(nodes, query_str=query))
            except Exception as error:  # Its message may quote the text.
                name, cause = type(postprocessor).__name__, type(error).__name__
                raise RecallError(f"the postprocessor {name} failed: {cause}") from None
        return [
            hit if node.score is None else replace(hit, score=float(node.score))
            for node in nodes
            if (hit := by_id.pop(node.node_id, None))
        ]

    return rerank if postprocessors else None


def _node(node_id: str, hit: Hit) -> NodeWithScore:
    from llama_index.core.schema import NodeWithScore, TextNode

    metadata = {
        "kind": hit.kind,
        "session_id": hit.session_id,
        "speaker": hit.speaker,
        "date": hit.timestamp.isoformat(),
    }
    node = TextNode(
        id_=node_id,
        text=hit.text,
        extra_info=metadata,
        # Rerankers then read the text alone.
        excluded_embed_metadata_keys=list(metadata),
        excluded_llm_metadata_keys=list(metadata),
    )
    return NodeWithScore(node=node, score=hit.score)
