"""Options for one call, events, usage, structured output and documents."""

import json
import threading

import pytest
from llama_index.core import VectorStoreIndex
from llama_index.core.agent.workflow import AgentStream, ToolCall, ToolCallResult
from llama_index.core.base.base_retriever import BaseRetriever
from llama_index.core.llms import ChatMessage, DocumentBlock, MockLLM, TextBlock
from llama_index.core.retrievers import VectorIndexRetriever
from llama_index.core.schema import TextNode
from llama_index.core.tools import QueryEngineTool, RetrieverTool
from llama_index.core.workflow import Context, Event
from pydantic import BaseModel

from llamamem import InputError, ModelError, RecallError, tool
from llamamem.testing import Billed, Cut, KeywordEmbedding, ScriptedLLM, call
from tests.agent.kit import ASK
from tests.helpers import WINDOW_ONLY, assistant, texts, user


def balance() -> str:
    return "$7"


class Claim(BaseModel):
    city: str
    amount: int


class Progress(Event):
    note: str


@pytest.fixture
def index():
    passages = {
        "hail": "Hail damage to a roof is covered",
        "flood": "Flood damage " + "is not " * 90,
    }
    nodes = [TextNode(id_=k, text=text, metadata={"page": 4}) for k, text in passages.items()]
    return VectorStoreIndex(nodes, embed_model=KeywordEmbedding())


def test_options_hold_for_one_call(open_on_store, scripted_llm, ask):
    session, other = open_on_store(WINDOW_ONLY).session("a"), ScriptedLLM(call("balance"), "Rich")
    reply = ask(session, "Balance?", system_prompt="Be brief", tools=[balance], llm=other)
    assert (reply.response, reply.sources[0].content) == ("Rich", "$7")
    assert other.prompts[0].messages[0].content == "Be brief"
    ask(session, "Thanks")
    (prompt,) = scripted_llm.prompts
    assert not prompt.tools and "Be brief" not in prompt


def test_a_system_message_in_the_history_is_sent_for_that_call(memory_engine, scripted_llm):
    session = memory_engine.session("a")
    session.chat("Hi", [ChatMessage("Speak French", role="system")])
    session.chat("Again")
    assert ["Speak French" in it.messages[0].content for it in scripted_llm.prompts] == [
        True,
        False,
    ]
    assert texts(session.chat_history) == ["Hi", "OK.", "Again", "OK."]


@pytest.mark.parametrize(
    "options",
    [
        {"system_prompt": 7},
        {"tools": balance},
        {"tools": "balance"},
        {"tools": [balance, balance]},
        {"llm": "gpt"},
        {"retriever": object()},
        {"output_cls": dict},
        {"output_class": Claim},
        {"chat_history": "Hi"},
    ],
)
def test_a_wrong_option_changes_nothing(memory_engine, scripted_llm, ask, options):
    with pytest.raises(InputError):
        ask(memory_engine.session("a"), "Hi", **{"chat_history": [ChatMessage("Old")], **options})
    assert (memory_engine.users(), scripted_llm.prompts) == ([], [])


def test_usage_covers_the_turn(memory_engine, scripted_llm, ask):
    scripted_llm.say(Billed(call("balance"), 100, 10), Billed("Rich", 120, 2, 96))
    usage = ask(memory_engine.session("a"), "Hi", tools=[balance]).usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.cached_tokens) == (220, 12, 96)


@pytest.mark.parametrize("way", ["stream", "astream"])
def test_events_come_in_order(memory_engine, scripted_llm, way):
    async def look(account: str, ctx: Context) -> str:
        ctx.write_event_to_stream(Progress(note="halfway"))
        return "$7"

    scripted_llm.say(call("look", account="main"), "You have $7")
    seen = ASK[way](memory_engine.session("a"), "Hi", tools=[look]).seen
    assert list(map(type, seen)) == [ToolCall, Progress, ToolCallResult, *[AgentStream] * 3]
    assert (seen[0].tool_kwargs, seen[2].tool_output.content) == ({"account": "main"}, "$7")
    assert "".join(it.delta for it in seen[3:]) == seen[-1].response == "You have $7"


def test_events_come_while_the_tool_runs(memory_engine, scripted_llm):
    heard = threading.Event()

    def slow(ctx: Context) -> bool:
        ctx.write_event_to_stream(Progress(note="begun"))
        return heard.wait(20)

    scripted_llm.say(call("slow"))
    reply = memory_engine.session("a").stream_chat("Hi", tools=[slow])
    for event in reply.events():
        if isinstance(event, Progress):
            heard.set()
    assert reply.sources[0].raw_output is True


def test_structured_output_gets_one_more_try(open_on_store, scripted_llm, ask):
    engine, fenced = open_on_store(), '```json\n{"city": "K\\u00f6ln", "amount": 750}\n```'
    scripted_llm.say({"city": "Köln", "amount": "lots"}, fenced)
    for _ in range(2):
        reply = ask(engine.session("a"), "File it", turn_id="r1", output_cls=Claim)
        assert reply.output == Claim(city="Köln", amount=750)
    assert "amount: Input should be a valid integer" in scripted_llm.prompts[1]
    assert texts(engine.session("a").chat_history) == ["File it", reply.response]
    assert "750" in engine.search("Köln", "a")[0].text
    assert "".join(it.delta for it in getattr(reply, "seen", ())) in ("", reply.response)


def test_output_that_fails_twice_is_not_stored(memory_engine, scripted_llm, ask):
    scripted_llm.say("No", {"city": "Oslo"})
    with pytest.raises(ModelError, match="amount: Field required"):
        ask(memory_engine.session("a"), "File it", output_cls=Claim)
    assert memory_engine.users() == []


def test_a_retrievers_passages_have_their_own_budget(open_on_store, scripted_llm, index, ask):
    engine = open_on_store({"documents": {"token_limit": 100}}, retriever=index.as_retriever())
    session = engine.session("a")
    for _ in range(2):
        reply = ask(session, "Is hail damage covered?", turn_id="r1")
        assert [(it.node_id, it.metadata) for it in reply.source_nodes] == [("hail", {"page": 4})]
    (prompt,) = scripted_llm.prompts
    assert "[1] page: 4\n\nHail damage to a roof" in prompt and "Flood" not in prompt
    explained = session.explain()
    assert [it.text for it in explained.documents] == ["Hail damage to a roof is covered"]
    assert 0 < explained.tokens["documents"] <= explained.limits["documents"] == 100
    engine.flush()
    assert "roof" not in json.dumps(engine.export("a"))
    assert not any("roof" in it for it in scripted_llm.background_prompts)


@pytest.mark.parametrize("kind", ["retriever", "query engine"])
def test_document_tools_cite_and_are_not_remembered(memory_engine, scripted_llm, index, ask, kind):
    if kind == "retriever":
        policy = RetrieverTool.from_defaults(
            VectorIndexRetriever(index, node_ids=["hail"]), name="policy"
        )
    else:
        query_engine = index.as_query_engine(llm=MockLLM(), similarity_top_k=1)
        policy = QueryEngineTool.from_defaults(query_engine, name="policy")
    scripted_llm.say(call("policy", input="hail"), "Yes")
    for _ in range(2):
        reply = ask(memory_engine.session("a"), "Hail?", turn_id="r1", tools=[policy])
        assert [it.node_id for it in reply.source_nodes] == ["hail"]
        assert "roof" in reply.sources[0].content
    memory_engine.flush()
    assert not any("roof" in hit.text for hit in memory_engine.search("roof covered", "a", 20))
    assert not any("roof" in it for it in scripted_llm.background_prompts)


def test_a_failing_retriever_fails_the_turn(memory_engine):
    class Down(BaseRetriever):
        def _retrieve(self, query_bundle):
            raise ConnectionError(query_bundle.query_str)

    with pytest.raises(RecallError, match=r"retriever failed: ConnectionError$"):
        memory_engine.session("a").chat("Hi", retriever=Down())
    assert memory_engine.users() == []


def test_a_users_own_text_file_is_remembered(memory_engine):
    file = DocumentBlock(data=b"My boat is called Ada", document_mimetype="text/plain")
    memory_engine.session("a", "old").chat(ChatMessage(blocks=[TextBlock(text="See this"), file]))
    assert (
        "called Ada" in memory_engine.session("a").preview("What is my boat called?").recalled.text
    )


@pytest.mark.parametrize("role", ["user", "assistant"])
@pytest.mark.parametrize(("words", "is_whole"), [(3000, True), (9000, False)])
def test_the_previous_turn_is_always_there(memory_engine, scripted_llm, role, words, is_whole):
    long = "Start" + " word" * words + " end."
    turn = [user(long), assistant("Read")] if role == "user" else [user("Write"), assistant(long)]
    memory_engine.add([user("Earlier"), assistant("Yes"), *turn], "a")
    memory_engine.session("a").chat("Translate that")
    prompt = scripted_llm.prompts[0]
    assert "Start word" in prompt and prompt.tokens <= 4000
    assert (long in prompt, "shortened]" in prompt) == (is_whole, not is_whole)


def test_our_runner_follows_the_memorys_own_limit(make_memory_engine, scripted_llm):
    engine = make_memory_engine(WINDOW_ONLY)
    engine.add([user("word " * 30), assistant("Yes")] * 20, "a")
    session = engine.session("a")
    session.memory.token_limit = 150
    session.chat("Hi")
    assert 50 < scripted_llm.prompts[0].tokens <= 150


def test_the_users_zone_dates_their_messages_and_the_prompt(memory_engine):
    session = memory_engine.session("a", "old", timezone="America/Denver")
    session.chat("My boat is called Ada")
    assert session.messages()[0].timestamp.utcoffset().total_seconds() in (-6 * 3600, -7 * 3600)
    later = memory_engine.session("a", timezone="America/Denver")
    assert "2040-01-01" in later.preview("My boat?", now="2040-01-02T05:00:00Z").recalled.text
    with pytest.raises(InputError, match="time zone"):
        memory_engine.session("a", timezone="Denver")


def cited(reply):
    return [node.node_id for node in reply.source_nodes]


def test_a_turn_that_waits_for_approval_keeps_its_documents(
    memory_engine, scripted_llm, index, ask
):
    session, tools = memory_engine.session("a"), [tool(balance, approval=True)]
    options = {"turn_id": "r1", "tools": tools, "retriever": index.as_retriever(similarity_top_k=1)}
    scripted_llm.say(call("balance"))
    first, again = (ask(session, "Hail on my roof", **options) for _ in range(2))
    decided = ask(session, [first.pending[0].approve()], tools=tools)
    assert cited(first) == cited(again) == cited(decided) == ["hail"]


def test_a_turn_that_was_cut_and_retried_cites_each_document_once(
    memory_engine, scripted_llm, index
):
    session = memory_engine.session("a")
    options = {"turn_id": "r1", "retriever": index.as_retriever(similarity_top_k=1)}
    scripted_llm.say(Cut("It is"))
    with pytest.raises(ModelError):
        ASK["stream"](session, "Hail on my roof", **options)
    whole, again = (session.chat("Hail on my roof", **options) for _ in range(2))
    assert cited(whole) == cited(again) == ["hail"]
    assert len(session.explain().documents) == 1


def test_a_stored_output_that_masking_has_broken_names_the_cause(make_memory_engine, scripted_llm):
    session = make_memory_engine({"privacy": {"redact": ["card"]}}).session("a")
    scripted_llm.say({"city": "Oslo", "amount": 4111111111111111})
    session.chat("Claim", turn_id="r1", output_cls=Claim)
    with pytest.raises(InputError, match=r"privacy\.redact"):
        session.chat("Claim", turn_id="r1", output_cls=Claim)
