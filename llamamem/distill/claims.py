"""Holds what a model claims about the user against what the user said."""

import re
from collections.abc import Sequence

import msgspec

from llamamem.distill.figures import figures, unsupported
from llamamem.distill.gist import gist
from llamamem.distill.transcript import Said
from llamamem.recall.cues import is_bare_answer
from llamamem.recall.dates import MONTHS, pin_dates
from llamamem.recall.keywords import keyword_ids
from llamamem.recall.languages import ENGLISH, language_of
from llamamem.records.codec import new_id
from llamamem.records.derived import Fact

MAX_FACT_CHARS = 500
MAX_LABEL_CHARS = 80
# What every reply must respect. Asked for a yes or no, a small model says yes to everything.
STANDING_KINDS = ("answer style", "allergy", "diet", "disability", "language", "contact method")
# Missing an allergy does harm, so it is not left to the model alone, in any common language.
ALLERGY = re.compile("all?[eé]rg|anaphyla|аллерг|过敏|過敏|アレルギ|알레르기", re.IGNORECASE)
# A small model often files "answer in bullet points" as "other", but under a topic like these.
_ANSWER_STYLE = re.compile(
    r"\b(?:answers?|repl(?:y|ies)|responses?|format\w*|tone|communication)\b"
)

_NAME = re.compile(r"(?<=[a-z,] )[A-Z][a-z]{2,}")
_CHATTER = re.compile(
    r"^(?:\w+ ){1,3}(?:ask\w* (?:about|if|wh|how)|inquir|thank(?:s|ed)\b|greet|wants to know)|\?$"
)
_DENIED = re.compile(r"(?:\bnot|n['’]t|instead of|rather than) \W?(\d\S*)", re.IGNORECASE)
# A small model may write its quote as: the user said 'Tengo una hija'.
_WRAPPED = re.compile(r"^(?:the )?user \w+:? ['\"“](.+)['\"”]\.?$", re.IGNORECASE)
_THE_SPEAKER = ("i", "me", "we", "user", "the user")


class Claim(msgspec.Struct, frozen=True):
    """One fact as the model wrote it."""

    quote: str
    fact: str
    # The number of the user's message that holds the quote.
    message: int | None = None
    person: str | None = None
    topic: str | None = None
    kind: str | None = None


def verify(claim: Claim, shown: Sequence[Said]) -> Fact | None:
    """The claim as a fact, if a user's message among those `shown` to the model bears it out."""
    text = " ".join(claim.fact.split())
    if not text or _CHATTER.search(text) or max(len(text), len(claim.quote)) > MAX_FACT_CHARS:
        return None
    if not (pattern := _quote_pattern(_WRAPPED.sub(r"\1", claim.quote))):
        return None
    users = [index for index, said in enumerate(shown) if said.role == "user"]
    named = users[claim.message - 1 : claim.message] if claim.message else []
    matches = [(index, pattern.search(shown[index].text)) for index in named + users]
    quotes = [(index, match[0]) for index, match in matches if match and "[cut]" not in match[0]]
    for index, quote in quotes:
        if _supports(shown, index, text):
            return _fact(claim, text, quote, shown[index])
    for index, quote in quotes:
        # "I don't eat meat" cannot prove "vegetarian", nor Chinese words their translation. Such
        # facts are too important to drop, so the user's own words stand in for the model's.
        is_translated = language_of(text) == ENGLISH != language_of(shown[index].text)
        if len(keyword_ids(quote)) > 1 and (claim.kind in STANDING_KINDS or is_translated):
            return _fact(claim, f"The user said: {' '.join(quote.split())}", quote, shown[index])
    return None


def topic_name(topic: str) -> str:
    """A topic in the one spelling that is stored."""
    return " ".join(topic.replace("_", " ").casefold().split())[:MAX_LABEL_CHARS]


def shares_a_term(text: str, source: str) -> bool:
    """Whether the two have a keyword or a number in common."""
    if keyword_ids(text) & keyword_ids(source):
        return True
    return not set(figures(text)).isdisjoint(figures(source))


def _fact(claim: Claim, text: str, quote: str, said: Said) -> Fact:
    topic = topic_name(claim.topic or "")
    is_standing = (
        claim.kind in STANDING_KINDS or ALLERGY.search(text) or _ANSWER_STYLE.search(topic)
    )
    fact = Fact(
        id=new_id(),
        text=pin_dates(text, said.time.date()),
        quote=quote,
        topic=topic,
        timestamp=said.time,
        subject=_person(claim, said) or said.name,
        speaker=said.name,
        standing=bool(is_standing),
        message_id=said.id,
        position=said.position,
    )
    return msgspec.structs.replace(fact, gist=gist(fact.statement))


def _person(claim: Claim, said: Said) -> str:
    """Whom the model named, if that is somebody else and the message names them too."""
    person = " ".join((claim.person or "").split())[:MAX_LABEL_CHARS]
    pattern = None if person.casefold() in _THE_SPEAKER else _quote_pattern(person)
    return person if pattern and pattern.search(said.text) else ""


def _quote_pattern(quote: str) -> re.Pattern[str] | None:
    """The same words in the same order. Models tidy case, spaces and punctuation."""
    lead, *inner = re.split(r"(\w+)", quote.strip())
    if not inner:
        return None
    body = r"\W+".join(inner[::2])
    whole = rf"(?<![A-Za-z0-9])(?<!\d[.,](?=\d)){body}(?![A-Za-z0-9]|(?<=\d)[.,]\d|['’]t\b)"
    return re.compile(f"(?:{re.escape(lead)})?{whole}(?:{re.escape(inner[-1])})?", re.IGNORECASE)


def _supports(shown: Sequence[Said], index: int, text: str) -> bool:
    """A real quote is not enough: a model may pin it on a guess, or on a prompt's example."""
    said, day = shown[index], shown[index].time.date()
    question = shown[index - 1].text if index and shown[index - 1].role == "assistant" else ""
    source = f"{question}\n{said.text}" if is_bare_answer(said.text) else said.text
    exchange = f"{question}\n{said.name}\n{said.text}"
    return (
        shares_a_term(text, exchange)
        and not _invents_a_name(text, said, shown)
        and not unsupported(text, pin_dates(source, day), [day])
        and not _is_denied(text, said.text)
    )


def _invents_a_name(text: str, said: Said, shown: Sequence[Said]) -> bool:
    """Only where capitals mark names: German gives one to every noun, "Nutzer" included."""
    if "german" in (language_of(text), language_of(said.text)):
        return False
    names = _NAME.findall(text.split(" ", 1)[-1])
    background = " ".join([*MONTHS, *(f"{it.name} {it.text}" for it in shown)]).casefold()
    # By their start alone, since names are inflected: "Italy" bears out "Italian".
    return any(name[:4].casefold() not in background for name in names)


def _is_denied(text: str, said: str) -> bool:
    """Whether `text` gives just the $500 of "it is $750, not $500"."""
    denied = set(figures(" ".join(_DENIED.findall(said))))
    return set() < set(figures(text)) <= denied and not _DENIED.search(text)
