"""Passages from a retriever or a document tool. They are cited, but never become memory."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.schema import MetadataMode, NodeWithScore, TextNode
from llama_index.core.tools import ToolOutput

from llamamem.errors import RecallError
from llamamem.memory.prompt import PromptSection, fit_section
from llamamem.records import markup
from llamamem.records.codec import storable_json, storable_text
from llamamem.records.session_extras import Document, SeenDocuments
from llamamem.records.tokens import count_tokens
from llamamem.repository.lists import DOCUMENTS, Change
from llamamem.repository.open_turn import OpenTurn
from llamamem.repository.session_log import SessionLog
from llamamem.runtime.loops import TOOLS

FRAME_TOKENS = 20


class Retrieved(NamedTuple):
    """The passages that fit their budget, and the section that holds them."""

    nodes: Sequence[NodeWithScore] = ()
    section: PromptSection = PromptSection()


def retrieve(retriever: BaseRetriever, question: str, limit: int) -> Retrieved:
    """The retriever's best passages, whole and numbered. Only a lone first one is shortened."""
    try:
        try:  # The async method blocks, or fails, on a vector store that has no async client.
            found = retriever.retrieve(question) if question.strip() else []
        except NotImplementedError:
            found = TOOLS.wait_for(retriever.aretrieve(question))
    except Exception as error:  # Its message may quote the question or a key.
        raise RecallError(f"the retriever failed: {type(error).__name__}") from error
    nodes: list[NodeWithScore] = []
    passages: list[str] = []
    room = limit - FRAME_TOKENS
    for node in found:
        text = storable_text(node.node.get_content(MetadataMode.LLM))
        passage = markup.defuse(f"[{len(nodes) + 1}] {text}\n\n")
        if (tokens := count_tokens(passage)) <= room or not nodes:
            nodes.append(node)
            passages.append(passage)
            room -= tokens
    section = fit_section(markup.DOCUMENTS, "".join(passages).rstrip(), limit)
    return Retrieved(nodes if section.text else (), section)


def documents_in(output: ToolOutput) -> list[NodeWithScore] | None:
    """What a retriever or a query engine found. None if the tool is not one that quotes any."""
    raw = output.raw_output
    found = getattr(raw, "source_nodes", raw)
    is_nodes = isinstance(found, list) and all(isinstance(it, NodeWithScore) for it in found)
    return found if is_nodes and (found or found is not raw) else None


def seen(turn: OpenTurn, nodes: Sequence[NodeWithScore], result_id: str | None = None) -> Change:
    """The change that records them, so that a repeat of the turn cites the same."""
    documents = tuple(
        Document(
            it.node_id,
            storable_text(it.node.get_content(MetadataMode.NONE)),
            None if it.score is None else float(it.score),
            storable_json(it.metadata, default=str),
            result_id,
        )
        for it in nodes
    )
    return Change(DOCUMENTS.of(turn.log.session_id), [SeenDocuments(turn.question.id, documents)])


def stored_documents(log: SessionLog, question_id: str) -> list[Document]:
    """Those recorded for one turn: its tools', and the retriever's of the latest try."""
    records = log.repository.read(log.owner, DOCUMENTS.of(log.session_id)).records
    latest = {
        document.result_id: record.documents
        for record in records
        if record.question_id == question_id
        for document in record.documents
    }
    return list(chain.from_iterable(latest.values()))


def as_node(document: Document) -> NodeWithScore:
    """A recorded document as LlamaIndex shows one."""
    node = TextNode(id_=document.node_id, text=document.text, extra_info=document.metadata)
    return NodeWithScore(node=node, score=document.score)
