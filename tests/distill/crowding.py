"""Prints evidence recall without and with a full set of facts and summaries in the budget.

python -m tests.distill.crowding DATASET...

They are made of the messages' own words, shuffled, so they match questions but hold no evidence.
"""

import random
import sys
from itertools import groupby
from pathlib import Path
from statistics import fmean

from llamamem import Config, create_engine
from llamamem.evaluation.dataset import read_sets
from llamamem.evaluation.measures import evidence_recall
from llamamem.evaluation.scratch import NEW_SESSION, scratch
from llamamem.records.codec import encode, new_id
from llamamem.records.derived import Fact, FactBatch, Summary
from llamamem.repository.lists import FACTS, SUMMARIES
from llamamem.stores.contract import Write

BUDGET = 1000
MESSAGES_PER_FACT, FACT_WORDS = 4, 12
TOKENS_PER_SUMMARY, SUMMARY_WORDS = 1200, 60


def jumble(messages, count):
    words = " ".join(message.text for message in messages).split()
    return " ".join(random.Random(0).sample(words, min(count, len(words))))


def derive(log):
    placed = list(enumerate(log.read().messages))
    asked = [(position, message) for position, message in placed if message.role == "user"]
    facts = [
        Fact(
            id=new_id(),
            text=jumble([message], FACT_WORDS),
            quote=message.text,
            topic=message.id,
            timestamp=message.timestamp,
            message_id=message.id,
            position=position,
        )
        for position, message in asked[::MESSAGES_PER_FACT]
    ]
    summaries = []
    for _, batch in groupby(placed, lambda it: it[1].offset // TOKENS_PER_SUMMARY):
        positions, messages = zip(*batch, strict=True)
        span = {"start": positions[0], "stop": positions[-1] + 1}
        text = jumble(messages, SUMMARY_WORDS)
        summaries.append(Summary(id=new_id(), timestamp=messages[-1].timestamp, text=text, **span))
    batch = FactBatch(id=new_id(), start=0, stop=len(placed), facts=tuple(facts))
    write = Write(log.name(FACTS), [encode(batch)])
    log.repository.commit(
        log.user_id, write, Write(log.name(SUMMARIES), list(map(encode, summaries)))
    )


def report(engine, users):
    engine.flush()
    for name, group in groupby(users, lambda user: user.set_name):
        recalls, tokens = [], []
        for user in group:
            session, texts = engine.session(user.id, NEW_SESSION), user.conversation.texts()
            for probe in user.conversation.questions:
                found = session.preview(probe.question).recalled
                recalls.append(evidence_recall([texts[it] for it in probe.evidence], found.text))
                tokens.append(sum(it.tokens for it in found.hits if it.kind in ("fact", "summary")))
        print(
            f"{name:10} recall {fmean(recalls):.3f}, facts and summaries {fmean(tokens):.0f} tokens"
        )


def main(paths):
    sets = read_sets(list(map(Path, paths)))
    with scratch(sets, Config(llm=None), lambda *_: None) as (users, open_engine):
        with open_engine(BUDGET) as engine:
            report(engine, users)
            for user in users:
                for info in engine.sessions(user.id):
                    derive(engine.logs.log(user.id, info.session_id))
        both = {name: {"enabled": True} for name in ("facts", "summaries")}
        with create_engine(engine.config.with_changes(**both)) as engine:
            report(engine, users)


if __name__ == "__main__":
    main(sys.argv[1:])
