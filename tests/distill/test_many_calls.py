"""Many background calls at once: claims across engines, limits and back-off."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from llama_index.core.llms import ChatMessage, ChatResponse

from llamamem import ModelError
from llamamem.distill import distiller
from llamamem.testing import HttpError, ScriptedLLM, ScriptedServer
from tests.distill.kit import (
    FACTS_ONLY,
    SUMMARIES_ONLY,
    Slow,
    claims,
    deductibles,
    notes,
    turn,
    turns,
    wait_for,
)

SAID = turn("My deductible is $500")


class Gate(ScriptedLLM):
    """A model that holds every call until it is opened, and counts those in flight."""

    reply: str
    is_open: bool = False
    running: int = 0
    peak: int = 0

    async def achat(self, messages, **kwargs):
        self.running += 1
        self.peak = max(self.peak, self.running)
        try:
            while not self.is_open:
                await asyncio.sleep(0.02)
        finally:
            self.running -= 1
        return ChatResponse(message=ChatMessage(self.reply, role="assistant"))


def fill(engine, users, messages=SAID):
    for number in range(users):
        engine.add(messages, f"user-{number}")


def test_four_workers_pay_for_sixty_batches_once(open_on_store):
    async def reply(prompt):
        await asyncio.sleep(0.05)
        return deductibles(prompt)

    engines = [open_on_store(FACTS_ONLY, llm=ScriptedLLM(background=reply)) for _ in range(4)]
    fill(engines[0], 60)
    assert engines[1].status().facts.pending == 60
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda engine: engine.flush(), engines))
    assert sum(len(engine.llm.background_prompts) for engine in engines) == 60
    status = engines[0].status().facts
    assert (status.pending, status.calls) == (0, 60)


def test_a_hundred_summaries_are_made_at_once_with_no_thread_each(make_memory_engine, monkeypatch):
    monkeypatch.setattr(distiller, "NOTICE_SECONDS", 0)
    gate, threads = Gate(reply=notes()), threading.active_count()
    engine = make_memory_engine({**SUMMARIES_ONLY, "summaries": {"concurrency": 100}}, llm=gate)
    for number in range(110):
        engine.add(turns(14), "ann", f"session-{number}")
    wait_for(lambda: gate.running == 100)
    assert threading.active_count() - threads < 10
    engine.close()
    wait_for(lambda: gate.running == 0)
    assert gate.peak == 100


@pytest.mark.parametrize(("users", "expected"), [(12, 5), (2, 2)])
def test_facts_keep_to_their_limit_and_to_one_call_for_a_user(make_memory_engine, users, expected):
    gate = Gate(reply=claims())
    engine = make_memory_engine({**FACTS_ONLY, "facts": {"concurrency": 5}}, llm=gate)
    for number in range(12):
        engine.add(SAID, f"user-{number % users}", f"session-{number}")
    with ThreadPoolExecutor(1) as thread:
        flushing = thread.submit(engine.flush)
        wait_for(lambda: gate.running == expected)
        gate.is_open = True
        flushing.result()
    assert (gate.peak, engine.status().facts.calls) == (expected, 12)


@pytest.fixture
def served(make_memory_engine):
    with ScriptedServer() as server:
        config = {**FACTS_ONLY, "llm": {"base_url": server.url, "max_retries": 0}}
        yield make_memory_engine(config, llm=None), server


def test_a_flush_slows_down_to_what_the_provider_accepts(served):
    engine, server = served
    running = 0

    async def at_most_three(prompt):
        nonlocal running
        if running >= 3:
            return HttpError(429)
        running += 1
        await asyncio.sleep(0.02)
        running -= 1
        return claims()

    server.script.background = at_most_three
    fill(engine, 40)
    engine.flush()
    status = engine.status()
    assert (status.ok, status.facts.pending, status.facts.calls) == (True, 0, 40)
    assert len(server.background_prompts) < 3 * 40


def test_in_an_outage_one_call_at_a_time_looks_for_its_end(served):
    engine, server = served
    server.script.background = HttpError(429)
    fill(engine, 40)
    with pytest.raises(ModelError, match="429"):
        engine.flush()
    assert len(server.background_prompts) < 2 * 40
    assert not engine.status().ok


def test_the_wait_that_the_provider_asks_for_is_kept(served):
    engine, server = served
    times = []

    def reply(prompt):
        times.append(time.monotonic())
        return HttpError(429, retry_after=1) if len(times) == 1 else claims()

    server.script.background = reply
    fill(engine, 1)
    engine.flush()
    assert times[1] - times[0] >= 1


@pytest.mark.parametrize("session_id", [None, "first"])
def test_a_result_is_dropped_if_another_session_that_it_read_was_erased(engine_with, session_id):
    first = engine_with(deductibles)
    first.add(SAID, "ann", "first")
    first.flush()

    slow = Slow(deductibles)
    engine = engine_with(slow)
    engine.add(turn("Sorry, my deductible is $750"), "ann", "second")
    slow.during(engine.flush, lambda: first.erase("ann", session_id))
    asked = [it for it in engine.llm.background_prompts if '1. user: "Sorry' in it]
    assert len(asked) == (2 if session_id else 1)
    assert engine.status("ann").facts.calls == len(asked) - 1
