"""Tells which language a text is in, well enough to choose a stemmer and an embedding model."""

import re
import string
from collections import Counter

ENGLISH = "english"
# A language in a script that has no stemmer, such as Chinese.
OTHER = "other"

_READ_CHARS = 300
# The names are Snowball's. Words that are also common in English are left out of the others.
_COMMON_WORDS = {
    ENGLISH: "the and is are was you your my i it of to that this what with for have not do did "
    "how can in on me we a at be about",
    "german": "der das ein eine einen ist sind und ich mein meine meinen meiner wie wo nicht mit "
    "für habe haben sie wir auf zu von dem den mir mich bitte wann welche auch bin ihre im",
    "spanish": "el la los las una un es que de en mi mis y por para con cuál cuándo qué cómo "
    "dónde tengo está del pero muy su al se soy yo",
    "french": "le la les une un est que de en et je j mon ma mes vous pas des du avec quel "
    "quelle ai suis dans il qui ce sont où votre au nous",
    "italian": "il la le una un è che di e mio mia miei per con non sono ho del della qual gli "
    "quando cosa dove nel",
    "portuguese": "o os uma um é que de em e meu minha meus minhas para com não eu tenho da "
    "qual quando você está na são",
    "dutch": "de het een en ik mijn niet van wat hoe voor zijn heb dat op je waar ook naar",
    "swedish": "och är jag att det en ett mitt mina inte på för har vad som av hur",
    "danish": "og er jeg det en et mit ikke på har hvad som af til hvor mig",
    "norwegian": "og er jeg det en et mitt ikke på har hva som av til hvor meg",
    "finnish": "ja ei että minä minun olen mikä se mitä ovat oli kanssa missä",
    "turkish": "bir ve bu için ile benim ne nedir çok mi değil var nerede",
    "romanian": "și este în cu pentru nu meu mea sunt că pe de la un",
    "hungarian": "az és egy hogy nem én mi meg vagyok hol volt",
}
_SPEAKERS: dict[str, list[str]] = {}
for _language, _words in _COMMON_WORDS.items():
    for _word in _words.split():
        _SPEAKERS.setdefault(_word, []).append(_language)
_ALL_WORDS = frozenset(_SPEAKERS)
_ENGLISH_WORDS = frozenset(_COMMON_WORDS[ENGLISH].split())

_SCRIPTS = {
    "russian": re.compile(r"[\u0400-\u04ff]"),
    "greek": re.compile(r"[\u0370-\u03ff]"),
    "arabic": re.compile(r"[\u0600-\u06ff]"),
    "tamil": re.compile(r"[\u0b80-\u0bff]"),
}
_NOT_LATIN = re.compile(r"[^\W\d_\x00-\u036f\u1e00-\u1eff]")
_MARKS = re.compile("[’¿¡]")
# Bytes translate several times faster than text does.
_TO_SPACES = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))


def plain_words(text: str) -> list[str]:
    """The words of `text` in lower case, split quickly at spaces and ASCII punctuation."""
    if not text.isascii():
        text = _MARKS.sub(" ", text)
    return text.lower().encode(errors="replace").translate(_TO_SPACES).decode().split()


def language_of(text: str, words: list[str] | None = None) -> str | None:
    """Snowball's name for the language of `text`, or `OTHER`. None if there is too little to tell.

    Other scripts are told by their letters, and Latin ones by their commonest words. A caller who
    has the text's `plain_words` can pass them.
    """
    text = text[:_READ_CHARS]
    if not text.isascii():
        letters = "".join(_NOT_LATIN.findall(text))
        # Codes and brand names are in Latin letters in any language, so many of those are allowed.
        if 3 * len(letters) > sum(map(str.isalpha, text)):
            return next((name for name, it in _SCRIPTS.items() if it.match(letters)), OTHER)
    common = _ALL_WORDS.intersection(plain_words(text) if words is None else words)
    english = len(common & _ENGLISH_WORDS)
    # One foreign word may be a name, as in "Los Angeles".
    if len(common) - english > max(english, 1):
        votes = Counter([name for word in common for name in _SPEAKERS[word] if name != ENGLISH])
        if (most := max(votes.values())) > max(english, 1):
            return next(name for name in _COMMON_WORDS if votes[name] == most)
    return ENGLISH if 2 * english > len(common) else None


def common_words(language: str) -> list[str]:
    """The words that say nothing about a text in `language` except that it is in it."""
    return _COMMON_WORDS.get(language, "").split()
