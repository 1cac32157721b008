"""Hides secrets in a text. The result has the same length, so positions in it still hold."""

import re
from collections.abc import Callable, Iterable, Iterator

from llamamem.privacy.numbers import Place, cards, ibans, national_ids

type Finder = Callable[[str], Iterable[Place]]

MASK = "*"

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
_NAMES = ("pass", "key", "secret", "token", "bearer", "contrase")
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
_DIGITS = re.compile(r"\d\d\d")
_LONG_NUMBER = re.compile(r"\d(?:\W{0,2}\d){5}")
_HIDDEN = re.compile(r"[^ \n-]")


def secrets(text: str) -> Iterator[Place]:
    """API keys, tokens, private keys and passwords."""
    lowered = text.lower()
    if max(map(len, text.split()), default=0) >= 18:
        yield from (match.span() for match in _KEY.finditer(text))
    if "://" in text:
        yield from (match.span(1) for match in _URL_PASSWORD.finditer(text))
    if any(name in lowered for name in _NAMES):
        yield from (match.span(1) for match in _PRIVATE_KEY.finditer(text))
        yield from filter(None, map(_named_secret, _NAMED.finditer(text)))


def emails(text: str) -> Iterator[Place]:
    """Email addresses."""
    return (match.span() for match in (_EMAIL.finditer(text) if "@" in text else ()))


def phones(text: str) -> Iterator[Place]:
    """Numbers that are laid out as a phone's, or are said to be one."""
    yield from (match.span() for match in _PHONE.finditer(text))
    yield from (match.span(1) for match in _NAMED_PHONE.finditer(text))


def _only_with(sign: re.Pattern[str], find: Finder) -> Finder:
    """Most texts have no long number, and one quick look shows that."""
    return lambda text: find(text) if sign.search(text) else ()


KINDS: dict[str, Finder] = {
    "card": _only_with(_DIGITS, cards),
    "ssn": _only_with(_LONG_NUMBER, national_ids),
    "iban": _only_with(_LONG_NUMBER, ibans),
    "secret": secrets,
    "email": emails,
    "phone": _only_with(_LONG_NUMBER, phones),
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
    return masked(text, _NEVER_RECALLED)


def _named_secret(match: re.Match[str]) -> Place | None:
    """A plain word is no secret here, as in "my password is wrong" or "the secret is butter"."""
    group = "bearer" if match["bearer"] else "value"
    value = match[group].rstrip(".,;:?)}")
    has_digit = any(map(str.isdecimal, value))
    if match["password"]:
        is_odd = has_digit or match["quote"] or re.search(r"[a-z][A-Z]|[@#$%^&+]|!\w", value)
    else:
        is_odd = has_digit and len(value) >= 16
    if is_odd and len(value) >= 4 and not _NOT_A_VALUE.search(value):
        return match.start(group), match.start(group) + len(value)
    return None
