"""Finds card numbers, national ids and IBANs. Check digits are python-stdnum's work."""

import re
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

type Place = tuple[int, int]

# How far before a number its name may stand, as in "my card number is ...".
CUE_CHARS = 60
# How far the letters of an id or an IBAN may reach beyond its digits.
MARGIN_CHARS = 30

_LONG_NUMBER = re.compile(r"\d(?:[^\w:,]{0,2}+\d){5,}+")
# A word just before a number, that says it is something else.
_OTHER_LABEL = re.compile(
    r"(?:\b(?:order|claim|policy|tracking|invoice|ref|reference|confirmation|booking|reservation"
    r"|ticket|case|serial|imei|isbn|sku|item|product|part|transaction|shipment|member|receipt)"
    r"(?:[\s_]*(?:numbers?|num|no|nr|ids?|code))?(?:\s+(?:is|was))?)[\s\"'#:=.(]*$",
    re.IGNORECASE,
)
_CARD_CUE = re.compile(r"card|visa|amex|karte|tarjeta|carte|卡", re.IGNORECASE)
_GAP = r"[ .\-\u00a0\u2009\u202f\u2010-\u2015]"
# Neither the end of a longer code such as CLM-4111…, nor a number's decimals.
_START = r"(?<![A-Za-z_\d])(?<![A-Z\d]-)(?<!\d\.)"
_END = r"(?![A-Za-z_\d]|[-.]\d)"
_CARD = re.compile(
    rf"{_START}(?=(\d{{13,19}}|\d{{4}}(?P<gap>{_GAP}|  )"
    rf"(?:\d{{6}}(?P=gap)\d{{4,5}}|\d{{4}}(?P=gap)\d{{4}}(?P=gap)\d{{3,4}})){_END}"
    r"(?P<more>(?P=gap)\d{3}(?!\d))?)"
)
# The first digits and the lengths that the card networks issue.
_ISSUED = re.compile(
    r"4\d{15}|(?:5[1-5]|2[2-7]|35|6[0245])\d{14}|3[47]\d{13}|3[0689]\d{12}|62\d{17}"
)
_IBAN = re.compile(
    r"(?<![A-Za-z\d])(?=([A-Za-z]{2}\d\d(?:[ \u00a0-]?[A-Za-z\d]){11,30}))", re.ASCII
)


class NationalId(NamedTuple):
    """One country's id. A number counts if it is valid and either is named or has its layout."""

    # The python-stdnum module that checks it. None if it has no check digit.
    checker: str | None
    # The words that name it.
    cue: str
    # Any way to write it.
    shape: str
    # A layout that little else has.
    layout: str = "(?!)"


def _digits(count: int) -> str:
    return rf"\d(?:{_GAP}?\d){{{count - 1}}}"


NATIONAL_IDS = (
    NationalId(
        None,
        r"ssn|ss#|social|itin|tin|tax[ _]?(?:payer )?id",
        _digits(9),
        rf"(?!000|666|9..{_GAP}[0-4])\d{{3}}([-\u2010-\u2015])(?!00)\d\d\1(?!0000)\d{{4}}",
    ),
    NationalId("ca.sin", r"sin|social insurance|nas", _digits(9)),
    NationalId("nl.bsn", r"bsn|burgerservicenummer|sofinummer", _digits(9)),
    NationalId("au.tfn", r"tfn|tax file", _digits(9)),
    NationalId("gb.nhs", r"nhs", _digits(10)),
    NationalId("de.idnr", r"steuer\S*|idnr|identifikationsnummer|tax id", _digits(11)),
    NationalId("pl.pesel", r"pesel", _digits(11)),
    NationalId("br.cpf", r"cpf", _digits(11), r"\d{3}\.\d{3}\.\d{3}-\d\d"),
    NationalId("in_.aadhaar", r"aadhaa?r|uid", _digits(12)),
    NationalId("za.idnr", r"id number|identity number", _digits(13)),
    NationalId("fr.nir", r"nir|insee|s[ée]cu\w*", _digits(15)),
    NationalId("se.personnummer", r"personnummer", r"(?:\d\d)?\d{6}[-+]?\d{4}"),
    NationalId("cn.ric", r"id", r"\d{17}[\dXx]", r"\d{6}(?:19|20)\d{9}[\dXx]"),
    NationalId("es.dni", r"dni|nif", r"\d{8}[ -]?[A-Za-z]"),
    NationalId("es.nie", r"nie", r"[XYZxyz][ -]?\d{7}[ -]?[A-Za-z]"),
    NationalId(
        None,
        r"nino|national insurance|ni (?:number|no)",
        r"[A-Za-z]{2}(?: ?\d\d){3} ?[A-Da-d]",
        r"[A-Z]{2}(?: \d\d){3} [A-D]",
    ),
    NationalId(
        None,
        r"passport|national id|driv\w+['’]?s? licen[cs]e",
        r"[A-Z]{0,2}\d{7,12}",
    ),
)
_COMPILED_IDS = [
    (
        it.checker,
        re.compile(rf"(?<![a-z])(?:{it.cue})(?![a-z])\D*$", re.IGNORECASE),
        re.compile(f"{_START}{it.shape}{_END}"),
        re.compile(it.layout),
    )
    for it in NATIONAL_IDS
]


def long_numbers(text: str) -> list[Place]:
    """The parts of a text around its numbers of six digits or more. Only these are searched."""
    parts: list[Place] = []
    for match in _LONG_NUMBER.finditer(text):
        start, stop = max(match.start() - MARGIN_CHARS, 0), match.end() + MARGIN_CHARS
        parts.append((parts.pop()[0] if parts and start <= parts[-1][1] else start, stop))
    return parts


def cards(text: str) -> Iterator[Place]:
    """Card numbers that pass Luhn's check."""
    for match in _matches(_CARD, text, long_numbers(text)):
        start = match.start()
        for stop in (match.end("more"), match.end(1)):
            number = "".join([str(int(it)) for it in text[start:stop] if it.isdecimal()])
            if stop > start and _is_valid("luhn", number) and not _is_something_else(text, start):
                is_named = stop == match.end(1) and _CARD_CUE.search(_before(text, start))
                if is_named or _ISSUED.fullmatch(number):
                    yield start, stop
                    break


def national_ids(text: str) -> Iterator[Place]:
    """Social security numbers and their like."""
    near = long_numbers(text)
    for checker, cue, shape, layout in _COMPILED_IDS:
        for match in _matches(shape, text, near):
            if (
                (layout.fullmatch(match[0]) or cue.search(_before(text, match.start())))
                and not _is_something_else(text, match.start())
                and (checker is None or _is_valid(checker, match[0]))
            ):
                yield match.span()


def ibans(text: str) -> Iterator[Place]:
    """Bank accounts in the international form, with the right length and check digits."""
    for match in _matches(_IBAN, text, long_numbers(text)):
        start = match.start()
        # The pattern may have run on into the next words.
        stops = [
            at for at in range(start + 15, match.end(1) + 1) if not text[at : at + 1].isalnum()
        ]
        if stop := next((it for it in stops if _is_iban(text[start:it])), None):
            yield start, stop


def _matches(pattern: re.Pattern[str], text: str, parts: list[Place]) -> Iterator[re.Match[str]]:
    for start, stop in parts:
        yield from pattern.finditer(text, start, stop)


def _is_iban(text: str) -> bool:
    from stdnum import iban

    return bool(iban.is_valid(text, check_country=False))


def _is_valid(checker: str, number: str) -> bool:
    return bool(import_module(f"stdnum.{checker}").is_valid(number))


def _before(text: str, start: int) -> str:
    return text[max(start - CUE_CHARS, 0) : start]


def _is_something_else(text: str, start: int) -> bool:
    return bool(_OTHER_LABEL.search(_before(text, start)))
