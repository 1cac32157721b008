"""What a question asks for, read from its wording."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from difflib import get_close_matches

from llamamem.recall.cues import CONSENT, FIRST_PERSON, asks, word_set
from llamamem.recall.keywords import identifiers, keyword_ids, with_terms
from llamamem.recall.languages import ENGLISH, language_of
from llamamem.recall.ranking.timeframe import ANY_SESSION, Period, read_timeframe, within
from llamamem.recall.table import PassageTable
from llamamem.records.codec import storable_text
from llamamem.records.message import Message

# Of a longer question, such as a pasted document, the start and the end are read.
READ_CHARS = 2000
CONTEXT_CHARS = 200
# A name of this many letters may be misspelt. So many speakers' names are compared.
LONG_NAME, MAX_NAMES = 7, 20

_SMALL_TALK = CONSENT | word_set(
    "thanks thank thx ty you so very much a lot many k great cool nice perfect awesome please "
    "good got it sounds hi hello hey there morning bye goodbye cheers lol haha no "
    "for the your help again that s all "
    "danke vielen dank schön hallo tschüss gracias muchas hola adiós merci beaucoup "
    "谢谢 谢谢你 你好 再见"
)
_WORD = re.compile(r"\w+")
_CAPITALISED = re.compile(r"\b(?![a-z])(\w+)(['’]s\b)?")
_GOES_ON = re.compile(r"\W*(?:(?:and|but|also|what about|how about|und|y|et)\b|那)")
_POINTS_BACK = word_set("it its that this those these they them their he him his she her one there")
_ABOUT_REPLY = re.compile(
    r"\b(?:did you|your (?:advice|answer|suggestion|recommendation)s?|you (?:\w+ )?"
    r"(?:said|told|gave|wrote|sent|made|(?:suggest|recommend|mention|explain|list|show|quot)ed))\b"
)
_WHEN = re.compile(
    r"\b(?:when|how long|(?:what|which) (?:time|day|date|month|year)"
    r"|how many (?:day|week|month|year)s)\b"
)
_WHICH = re.compile(r"(?:where|which|who|what \w+s)\b")
_AMOUNT = re.compile(r"\b(?:how (?:many|much|long|old)|total)\b")
_SUGGESTION = re.compile(
    r"\b(?:(?:recommend|suggest)(?:ations?|ions?)?|should (?:i|we)|help me|ideas|tips|advice"
    r"|what are some|(?:best|good) (?:ways?|places?|options?)|(?:what|where) can (?:i|we))\b"
)
_HELP = re.compile(r"\b(?:(?:can|could|would) you|(?:do|can) i)\b")
_OWN = re.compile(
    r"\b(?:my|mine|myself|our|ours|we|(?<!how do )(?<!how can )i|for me|remind|remember|again"
    r"|earlier|(?:this|that|these|those) (?!is\b)\w+"
    r"|mein\w*|unser\w*|ich|mis?|nuestr\w+|mon|mes|ma|je|meu|minha|mi[oa]|mijn|мо[йяеёи]\w*)\b"
    r"|[我私僕]"
)
_ABOUT_TALK = re.compile(
    r"\b(?:talk(?:ed|ing)?|discuss\w*|chat(?:s|ted|ting)?|spoke|speak(?:ing)?|conversations?"
    r"|sa(?:y|id)|told|mention\w*|cover(?:ed)?|summar\w+|recap\w*|happened|(?:go|went) over"
    r"|br(?:ing|ought) up|c[ao]me up|(?:did|have) (?:i|you) (?:ask|tell)\w*"
    r"|gesprochen|besprochen|geredet|habl\w+|parlé|discuté)\b|聊|谈|讨论|说了"
)
_TO_TALK = re.compile(r"\b(?:(?:can|could|shall|should) we|let['’]s|to) (?:talk|chat|speak)\b")
# A question with no other keywords than these asks for all that was said at some time.
_RECAP_KEYWORDS = keyword_ids(
    "tell told talk discuss discussion chat spoke speak conversation session call say said mention "
    "cover summarise summarize summary recap overview rundown happen go went bring brought come "
    "came ask remind remember recall give catch sort kind thing stuff topic subject main key point "
    "detail everything anything earlier early morning afternoon evening night back please quick "
    "brief briefly short hi hello hey can us let know like exactly together get got done far time"
)
_RECAP_FOREIGN = re.compile(
    r"\b(?:worüber|wir|haben|beim|[bg]esprochen|geredet|de|qué|hablamos|quoi|avons|nous|parlé)\b"
    r"|[我你们聊谈讨论说了过些的是什么吗]"
)
_ABOUT_ME = re.compile(
    r"\b(?:(?:know|knew|remember|recall|learn(?:ed|t)?|have|hold|stored?|saved?|tell me|facts"
    r"|information|everything|told you)(?: \w+){0,2} (?:about|of|on) (?:me|myself)"
    r"|who am i|describe me|(?:what(?:['’]s| is)|show(?: me)?) (?:in )?(?:my profile|your memory)"
    r"|über mich|(?:sabes|recuerdas) (?:de|sobre|acerca de) m[ií]|(?:sur|de) moi)"
    r"(?: (?:so far|now|already|please|in your memory|on file|exactly))*\W*$"
    r"|(?:关于我|对我)\w{0,4}(?:知道|了解|记得)|(?:知道|了解|记得)\w{0,2}我(?:的)?(?:什么|多少|哪些)"
)


@dataclass(frozen=True)
class Question:
    """A question, as ranking sees it."""

    # What to search for: the question without the speakers' names.
    text: str
    words: frozenset[str]
    keywords: frozenset[int]
    identifiers: set[str]
    # The turn before it, if it cannot be understood alone.
    context: str
    # Whose words it is after: a name, "user" or "assistant". None if anybody's.
    speaker: str | None
    periods: list[Period]
    is_foreign: bool
    is_small_talk: bool
    # It is about the user or their past, and not about the world in general.
    is_personal: bool
    # It asks for all that was said in `periods`, on no subject in particular.
    is_recap: bool
    asks_profile: bool
    asks_about_talk: bool
    asks_when: bool
    asks_which: bool
    asks_amount: bool
    # It asks for help or advice, on which the user's preferences may bear.
    asks_advice: bool
    # It asks for a suggestion, on which any fact about the user may bear.
    asks_suggestion: bool

    def in_shared_memory(self) -> Question:
        """Without the conversations that it names, which are the user's own."""
        return replace(self, periods=[it for it in self.periods if it.session == ANY_SESSION])


def read_question(
    text: str,
    table: PassageTable,
    now: datetime,
    session_id: str = "",
    window: Sequence[Message] = (),
) -> Question:
    """Read `text`, which is asked after `window` in a session of the owner of `table`."""
    earlier = window[:-1] if window and window[-1].text == text else window
    if len(text) > READ_CHARS:
        text = f"{text[: READ_CHARS // 2]} {text[-READ_CHARS // 2 :]}"
    text = storable_text(text)
    lower = text.lower()
    words = _WORD.findall(lower)
    is_small_talk = _SMALL_TALK.issuperset(words)
    if is_small_talk and not CONSENT.isdisjoint(words) and earlier and asks(earlier[-1].text):
        # "Shall I pay him?" "Yes": the model now needs what was recalled for the turn before.
        return read_question(_last_turn(earlier), table, now, session_id)
    nameless, named = _without_names(text, table)
    leans_back = _GOES_ON.match(lower) or (len(words) <= 8 and _POINTS_BACK.intersection(words))
    context = _last_turn(earlier) if leans_back or len(words) <= 2 else ""
    periods, timeless, names_conversations = read_timeframe(nameless, table, session_id, now)
    about_talk = names_conversations or bool(_ABOUT_TALK.search(_TO_TALK.sub("", lower)))
    is_recap = about_talk and keyword_ids(_RECAP_FOREIGN.sub(" ", timeless)) <= _RECAP_KEYWORDS
    if is_recap and not (periods or names_conversations):
        is_recap = not named and not {"we", "our"}.isdisjoint(words)  # "What have we discussed?"
        periods = [Period(-math.inf, math.inf)] * is_recap
    speaker = _speaker(lower, words, named, has_names=bool(table.first_names))
    asks_suggestion = "did" not in words and bool(_SUGGESTION.search(lower))
    return Question(
        text=nameless if _WORD.search(nameless) else text,
        words=frozenset(_WORD.findall(with_terms(lower))),
        keywords=keyword_ids(nameless),
        identifiers={it for it in identifiers(timeless) if _is_code(it, table)},
        context=context,
        speaker=speaker,
        periods=periods,
        is_foreign=language_of(text) not in (None, ENGLISH),
        is_small_talk=is_small_talk,
        is_personal=bool(
            nameless != text
            or asks_suggestion
            or speaker == "assistant"
            or (about_talk and within(table, periods).any())
            or _OWN.search(f"{context.lower()} {lower}")
        ),
        is_recap=is_recap,
        asks_profile=bool(_ABOUT_ME.search(lower)),
        asks_about_talk=about_talk,
        asks_when=bool(_WHEN.search(lower)),
        asks_which=bool(_WHICH.match(lower)),
        asks_amount=bool(_AMOUNT.search(lower)),
        asks_advice=asks_suggestion or bool(_HELP.search(lower)),
        asks_suggestion=asks_suggestion,
    )


def _without_names(text: str, table: PassageTable) -> tuple[str, set[str]]:
    """People seldom say their own names, so a name would find what others said to them."""
    named = set()

    def drop(match: re.Match[str]) -> str:
        name = _speaker_called(match[1].lower(), table)
        if name is None or (match.start() == 0 and not match[2]):  # "Will it rain?"
            return match[0]
        before, after = text[: match.start()], text[match.end() :]
        if match[2] or not (before.endswith(", ") or after.startswith((",", "!"))):  # "Hi Ava, ..."
            named.add(name)
        return ""

    return _CAPITALISED.sub(drop, text) if table.first_names else text, named


def _speaker_called(word: str, table: PassageTable) -> str | None:
    """Names are often misspelt, so a long one need only be close."""
    if word not in table.first_names and len(word) >= LONG_NAME:
        long_names = [name for name in table.first_names if len(name) >= LONG_NAME]
        word = next(iter(get_close_matches(word, long_names[:MAX_NAMES], 1, cutoff=0.75)), word)
    return table.first_names.get(word)


def _speaker(lower: str, words: list[str], named: set[str], has_names: bool) -> str | None:
    if named:
        return min(named) if len(named) == 1 else None
    if _ABOUT_REPLY.search(lower):
        return "assistant"
    return "user" if FIRST_PERSON.intersection(words) or not has_names else None


def _is_code(code: str, table: PassageTable) -> bool:
    """Years are not, and nor are ordinals such as "1st", which may have been spelled out."""
    return not (code.endswith(("st", "nd", "rd", "th")) and code[:-2].isdigit()) and not any(
        code == str(year) for year in table.years
    )


def _last_turn(window: Sequence[Message]) -> str:
    """The start of the last question, and of its reply."""
    last = {it.role: it for it in window[-20:] if it.role in ("user", "assistant")}
    return " ".join(message.text[:CONTEXT_CHARS] for message in last.values())
