"""Hides secrets in a text. The result has the same length, so positions in it still hold."""

import re
from collections.abc import Callable, Iterable, Iterator

from llamamem.privacy.numbers import CUE_CHARS, Place, cards, ibans, long_numbers, national_ids

type Finder = Callable[[str], Iterable[Place]]

MASK = "*"
SHORTEST_KEY = 19

_KEY = re.compile(
    r"""(?<![\w-])(?:
        (?:sk|rk|gsk|xai|pplx|whsec|glpat|gh[pousr]|github_pat|hf|npm|pypi|xox[a-z]|xapp|shpat)
            [-_](?=[\w-]{0,200}(?:\d|[A-Z][\w-]{0,200}[A-Z]))[\w-]{16,}
      | (?:AKIA|ASIA)[A-Z\d]{16}\b
      | AIza[\w-]{30,}
      | (?:eyJ[\w-]{8,}+\.|SG\.|ya29\.)[\w-]{8,}[\w.-]*\w
    )""",
    re.VERBOSE | re.ASCII,
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----((?:[\w+/=\s\\:,]|-(?!-))+)", re.ASCII)
_URL_PASSWORD = re.compile(r"://[^\s:/@]{0,100}:([^\s/@<{$]{1,200})@")
_NAMED = re.compile(
    r"""(?:(?P<password>pass(?:word|wd|phrase|code|wort)|contraseña|mot\ de\ passe)
        | api[ _-]?key | secret(?:[ _-]?(?:access[ _-]?)?key)? | access[ _-]?key | token )
        (?:\ (?:for|to|on)(?:\ \w+){1,3}?)?
        (?:["']?\ ?[:=]\ ?|\ (?:is|was|to|ist|es|est)(?:\ now)?:?\ )
        (?P<quote>["'`]?)(?P<value>[^\s"'`]{4,500})
      | bearer\ (?P<bearer>[\w.~+/=-]{16,})""",
    re.VERBOSE | re.IGNORECASE,
)
_NAMES = ("pass", "contrase", "mot de", "api", "secret", "access", "token", "bearer")
# Code and placeholders: `request.form[...]`, `<your key>`, `${TOKEN}`.
_NOT_A_VALUE = re.compile(r"^[<{$%*]|[(\[]|^[A-Za-z_]\w*\.[A-Za-z_]|://")
_EMAIL = re.compile(r"(?<![\w.%+-])[\w.%+'-]{1,64}@(?:[^\W_][\w-]{0,62}\.){1,8}[^\W\d_]{2,24}")
_PHONE = re.compile(
    r"""(?<![\w+-])(?<!\d\.)(?:
        \+\d{1,3}[ .-]?(?:\(\d{1,4}\)[ .-]?)?\d(?:[ .-]?\d){6,12}
      | (?:1[ .-]?)?(?:\(\d{3}\)\ ?|\d{3}[ .-])\d{3}[ .-]\d{4}
      | 0\d{2,4}\ \d{3,4}\ ?\d{3,4}
    )(?![\w]|[-.]\d)""",
    re.VERBOSE,
)
_NAMED_PHONE = re.compile(
    r"(?:phone|mobile|\bcell|\btel\b|\bfax|whatsapp|(?:call|text|reach) me|\bmy number)"
    r"[^\d\n.]{0,20}(\d(?:[ .-]?\d){6,14})(?!\d)",
    re.IGNORECASE,
)
_HIDDEN = re.compile(r"[^ \n-]")
_SECURITY_CODE = re.compile(
    r"(?<![a-z])(?:cvv2?|cvc2?|security.code|pin(?:.code|.number)?)"
    r"(?: is)?[\s\"':=]+(\d{3,6})(?!\d)",
    re.IGNORECASE,
)


def security_codes(text: str) -> Iterator[Place]:
    """A card's security code or PIN, where it is named."""
    for at in _positions(text, ("cv", "security", "pin")):
        if match := _SECURITY_CODE.match(text, at):
            yield match.span(1)


def secrets(text: str) -> Iterator[Place]:
    """API keys, tokens, private keys and passwords."""
    if any(_KEY.search(word) for word in text.split() if len(word) >= SHORTEST_KEY):
        yield from (match.span() for match in _KEY.finditer(text))
    if "://" in text:
        yield from (match.span(1) for match in _URL_PASSWORD.finditer(text))
    if "PRIVATE KEY" in text:
        yield from (match.span(1) for match in _PRIVATE_KEY.finditer(text))
    for at in _positions(text, _NAMES):
        if (match := _NAMED.match(text, at)) and (place := _named_secret(match)):
            yield place


def emails(text: str) -> Iterator[Place]:
    """Email addresses."""
    return (match.span() for match in (_EMAIL.finditer(text) if "@" in text else ()))


def phones(text: str) -> Iterator[Place]:
    """Numbers that are laid out as a phone's, or are said to be one."""
    for start, stop in long_numbers(text):
        yield from (match.span() for match in _PHONE.finditer(text, start, stop))
        named = _NAMED_PHONE.finditer(text, max(start - CUE_CHARS, 0), stop)
        yield from (match.span(1) for match in named)


KINDS: dict[str, Finder] = {
    "card": lambda text: [*cards(text), *security_codes(text)],
    "ssn": national_ids,
    "iban": ibans,
    "secret": secrets,
    "email": emails,
    "phone": phones,
}
_NEVER_RECALLED = [KINDS[kind] for kind in ("card", "ssn", "iban", "secret")]


def masked(text: str, finders: Iterable[Finder]) -> str:
    """`text`, with all that the finders find turned into asterisks."""
    pieces, done = [], 0
    for start, stop in sorted([place for find in finders for place in find(text)]):
        start = max(start, done)
        if start < stop:
            pieces += [text[done:start], _HIDDEN.sub(MASK, text[start:stop])]
            done = stop
    return "".join([*pieces, text[done:]]) if pieces else text


def without_secrets(text: str) -> str:
    """`text` as it may be recalled, summarised, read for facts or embedded."""
    return masked(text, _NEVER_RECALLED if long_numbers(text) else (secrets, security_codes))


def _positions(text: str, words: Iterable[str]) -> Iterator[int]:
    """Where each word starts, in any case. This is many times faster than a regular expression."""
    lowered = text.replace("İ", "i").lower()  # The only letter whose lower case is longer.
    for word in words:
        at = lowered.find(word)
        while at >= 0:
            yield at
            at = lowered.find(word, at + 1)


def _named_secret(match: re.Match[str]) -> Place | None:
    """A plain word is no secret here, as in "my password is wrong" or "the secret is butter"."""
    group = "bearer" if match["bearer"] else "value"
    value = match[group].rstrip(".,;:?)}")
    has_digit = any(map(str.isdecimal, value))
    if match["password"]:
        is_quoted = match["quote"] and "password" not in value.lower()
        is_odd = bool(has_digit or is_quoted or re.search(r"[a-z][A-Z]|[@#$%^&+]|!\w", value))
    else:
        is_odd = has_digit and len(value) >= 16
    if is_odd and len(value) >= 4 and not _NOT_A_VALUE.search(value):
        return match.start(group), match.start(group) + len(value)
    return None
