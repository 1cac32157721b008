"""Several engines on one store do random things, and must agree with a simple model of them."""

import json
import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import count

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from llamamem import ErasedError, ModelError, tool
from llamamem.testing import ScriptedLLM, call
from tests.agent.kit import ASK
from tests.helpers import WINDOW_ONLY, assert_valid_for_openai, texts

ENGINES, USERS, SESSIONS = st.integers(0, 2), ("ann", "bo"), ("one", "two", "three")
PLACES = st.tuples(st.sampled_from(USERS), st.sampled_from(SESSIONS))
WAYS = st.sampled_from(sorted(ASK))


@dataclass(frozen=True)
class Turn:
    question: str
    # None for a turn with no tool; else the tool's name.
    tool: str | None
    results: tuple[str, ...] = ()
    is_answered: bool = False

    def texts(self):
        steps = [None, *self.results] if self.tool else []
        return [self.question, *steps, *[f"re {self.question}"] * self.is_answered]


def simulation(open_engine):
    paid, numbers, script = Counter(), count(), []

    def pay(name: str) -> str:
        paid[name] += 1
        return "paid"

    def fail(name: str) -> str:
        paid[name] += 1
        raise ValueError("declined")

    @tool(approval=True)
    def wire(name: str) -> str:
        return pay(name)

    def play(prompt):
        assert_valid_for_openai(prompt.messages)
        assert len(set(re.findall(r"(ann|bo)-\d", prompt.text))) == 1
        line = script.pop(0)
        return line() if callable(line) else line

    llm, config = ScriptedLLM(default=play), {**WINDOW_ONLY, "window": {"token_limit": 150}}
    engines = [open_engine(config, llm=llm, tools=[pay, fail, wire]) for _ in range(3)]

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.sessions = {(user, name): [] for user in USERS for name in SESSIONS}
            # Questions whose call waits, by place.
            self.waiting = {}
            script.clear()
            for user in USERS:
                engines[0].erase(user)

        def refuse_waiting(self, place, target=None):
            turns = self.sessions[target or place]
            for index, turn in enumerate(turns):
                if turn.question == self.waiting.get(place):
                    turns[index] = replace(turn, results=("refused",))
            if target is None:
                self.waiting.pop(place, None)

        @rule(
            engine=ENGINES,
            place=PLACES,
            way=WAYS,
            tool=st.sampled_from([None, "pay", "fail", "wire"]),
            fails=st.booleans(),
            is_overlapped=st.booleans(),
        )
        def chat(self, engine, place, way, tool, fails, is_overlapped):
            question = f"{place[0]}-{next(numbers)}"
            self.refuse_waiting(place)

            def answer():
                if is_overlapped:
                    self.chat((engine + 1) % 3, place, "sync", "pay", False, False)
                return TimeoutError() if fails else f"re {question}"

            script.extend([call(tool, name=question)] * bool(tool) + [answer] * (tool != "wire"))
            results = {"pay": ("paid",), "fail": ("declined",)}.get(tool, ())
            turn, turns = Turn(question, tool, results), self.sessions[place]
            turns += [turn] * bool(tool)
            try:
                ASK[way](engines[engine].session(*place), question, turn_id=question)
            except ModelError:
                assert fails
                return
            if tool == "wire":
                self.waiting[place] = question
            else:
                self.answered(place, turn)

        def answered(self, place, turn):
            others = [it for it in self.sessions[place] if it.question != turn.question]
            self.sessions[place] = [*others, replace(turn, is_answered=True)]

        @rule(engine=ENGINES, place=PLACES, way=WAYS, choice=st.integers(0, 99))
        def retry(self, engine, place, way, choice):
            turns = [it for it in self.sessions[place] if it.question != self.waiting.get(place)]
            if turns:
                turn = turns[choice % len(turns)]
                script.extend([f"re {turn.question}"] * (not turn.is_answered))
                reply = ASK[way](
                    engines[engine].session(*place), turn.question, None, turn.question
                )
                assert (reply.response, len(reply.sources)) == (
                    f"re {turn.question}",
                    bool(turn.tool),
                )
                if not turn.is_answered:
                    self.answered(place, turn)

        @rule(engine=ENGINES, place=PLACES, way=WAYS, approves=st.booleans())
        def decide(self, engine, place, way, approves):
            session = engines[engine].session(*place)
            if question := self.waiting.pop(place, None):
                (pending,) = session.pending()
                script.append(f"re {question}")
                ASK[way](session, [pending.approve() if approves else pending.refuse()])
                assert paid[question] == approves
                self.answered(place, Turn(question, "wire", ("paid" if approves else "refused",)))
            assert session.pending() == []

        @rule(engine=ENGINES, place=PLACES, turns=st.integers(1, 3))
        def rewind(self, engine, place, turns):
            engines[engine].session(*place).rewind(turns)
            del self.sessions[place][-turns:]
            if self.waiting.get(place) not in [it.question for it in self.sessions[place]]:
                self.waiting.pop(place, None)

        @rule(engine=ENGINES, place=PLACES, name=st.sampled_from(SESSIONS))
        def fork(self, engine, place, name):
            target = place[0], name
            if self.sessions[place] and not self.sessions[target]:
                engines[engine].session(*place).fork(name)
                self.sessions[target] = list(self.sessions[place])
                self.refuse_waiting(place, target)

        @rule(engine=ENGINES, place=PLACES, is_whole=st.booleans(), is_mid_turn=st.booleans())
        def erase(self, engine, place, is_whole, is_mid_turn):
            def erase():
                engines[engine].erase(place[0], None if is_whole else place[1])
                return "too late"

            if is_mid_turn:
                script.append(erase)
                with pytest.raises(ErasedError):
                    engines[(engine + 1) % 3].session(*place).chat(f"{place[0]}-0")
            else:
                erase()
            for other in self.sessions:
                if other == place or (is_whole and other[0] == place[0]):
                    self.sessions[other] = []
                    self.waiting.pop(other, None)

        @invariant()
        def the_store_holds_what_the_model_does(self):
            engine = engines[next(numbers) % 3]
            for place, turns in self.sessions.items():
                stored = texts(engine.session(*place).chat_history)
                stored = ["refused" if it and "was refused" in it else it for it in stored]
                assert stored == [text for turn in turns for text in turn.texts()]
            assert engine.users() == sorted({it[0] for it, turns in self.sessions.items() if turns})
            assert "bo-" not in json.dumps(engine.export("ann"))
            assert not script and max(paid.values(), default=0) <= 1

    return Machine


def test_random_chats_failures_retries_rewinds_forks_and_erasures(open_on_store, store_config):
    examples = 40 if store_config["type"] == "simple" else 6
    limits = settings(max_examples=examples, stateful_step_count=30)
    run_state_machine_as_test(simulation(open_on_store), settings=limits)
