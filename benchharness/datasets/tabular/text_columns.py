"""Whether a column of text holds categories, or numbers and dates that one-hot would spoil."""

import re
import unicodedata
import warnings

from benchharness.datasets.tabular.cells import binary_label, is_missing
from benchharness.errors import InputError
from benchharness.formats.sheets import Sheet, folded

WAYS_OUT = "list the column in ignore_columns or categorical_columns."

_MAX_LENGTH = 60
_MONTH = (
    r"(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)\.?"
)
_DAY = r"\d\d?(?:st|nd|rd|th|\.)?"
_TIME = r"\d{1,3}:[0-5]\d(?::\d\d)?(?:[.,]\d+)?\s?(?:[ap]\.?m\.?)?\s?(?:z|utc|gmt|[-+][\d:]+)?"
_DATE = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?|\d{4}年\d\d?月(?:\d\d?日)?"
    r"|(?:19|20)\d\d[-/](?:0\d|1[0-2])|\d\d?/(?:19|20)\d\d|\d{8}(?=t)"
    r"|(?:19|20)\d\d[- ]?[qwm]\d\d?|q[1-4][- /]\d{4}"
    rf"|(?:{_DAY}[- /]?)?{_MONTH}[-, /]*\d{{2,4}}|{_MONTH}[- ]{_DAY}(?:,? \d{{4}})?"
    rf"|{_DAY}[- ]{_MONTH}|\d{{4}}[- ]{_MONTH}(?:[- ]\d\d?)?"
)
_DATE_OR_TIME = re.compile(
    rf"(?:[a-z]{{3,9}},? )??(?:{_DATE})(?:[t ,]+\d.*)?|{_TIME}|\d\d? ?[ap]m"
    rf"|\d+ days?,? {_TIME}|\d+ ?h ?\d+ ?(?:m|min)?|\d+ ?m(?:in)? ?\d+ ?s",
    re.IGNORECASE,
)
_QUANTITY = re.compile(
    r"(?:(?:USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?|kr\.?|ca\.|approx\.?|[A-Z]{1,2}\$)\s?)?"
    r"[^\w#]{0,4}?(?P<number>\d(?:[\d.,'\s]*\d)?(?:[eE][-+]?\d+)?)\s?"
    r"(?!(?i:st|nd|rd|th)\b|[-_:=])(?P<unit>\D{0,12}|[a-z/]{1,5}\^?[23]|(?:±|\+/-)\s?[\d.,]+)"
)
_UNIT = re.compile(
    r"[kmµu]?g|lbs?|oz|[kcmµun]?m|mi|ft|in|[mµd]?l|m?s|sec|min|h|hrs?|°[cf]?|%|k?wh?|[kmg]?hz"
    r"|[kmgt]b|mph|km/h|m/s|ppm|mg/d?l|k?cal|[$€£¥]|usd|eur",
    re.IGNORECASE,
)
_NO_VALUE = re.compile(
    r"\W+|n\.?[adr]\.?|n/d|[<>]?\s?(?:bdl|lo[dq]|bql|blq)|missing|unknown|nil|trace|#.*[!?]|-?inf",
    re.IGNORECASE,
)
_PROGRAMMERS_NUMBER = re.compile(
    r"[-+]?(?:0x[\da-f_.]+(?:p[-+]?\d+)?|0b[01_]+|0o[0-7_]+|\d{1,3}(?:_\d{3})+(?:\.\d*)?"
    r"|\d*\.\d*d[-+]?\d+|\d[\d.]*\s?[x*\N{MULTIPLICATION SIGN}]\s?10\^[-+]?\d+)"
    r"|[a-z][\w.]*\(\[*'?[-+]?\d[\d.e+-]*'?\]*(?:, ?\w+=.*)?\)",
    re.IGNORECASE,
)
"""Such as 0x1f, 1_000, Fortran's 1.5D+02, and tensor(0.5)."""
_HAS_NUMBER_OR_DATE = re.compile(r"\d[.,/]\d|\d\D+(?:19|20)\d\d\b")
_DOUBLED_LETTERS = re.compile(r"(?:(.)\1++\W?)+")


def check_holds_categories(sheet: Sheet, name: str) -> None:
    """Judges by the distinct values, since a marker such as ND may fill most of the rows."""
    cells = sheet.columns[name].tolist()
    values = {cell for cell in set(cells) if not is_missing(cell)}
    short = [value for value in values if len(value) <= _MAX_LENGTH]
    dates = set(filter(_DATE_OR_TIME.fullmatch, short))
    quantities = {value: match for value in short if (match := _QUANTITY.fullmatch(value))}
    notations = set(filter(_PROGRAMMERS_NUMBER.fullmatch, short))
    words = values - dates - quantities.keys()
    others = [word for word in words if not _NO_VALUE.fullmatch(word)]
    if len(dates) > max(len(others), 1):
        wrong, kind = dates, "is a date or a time"
        advice = "Turn it into numbers, such as days since the first"
    elif len(notations) > max(len(set(others) - notations), 2):
        wrong, kind, advice = notations, "is not a plain number", "Write plain numbers"
    elif len(quantities) > len(others) and _are_measured(quantities, bool(words and not others)):
        wrong = words | {value for value, match in quantities.items() if value != match["number"]}
        kind = "is not a plain number" if wrong else "is a number stored as text"
        wrong = wrong or values
        advice = "Write plain numbers, and leave missing ones empty"
    else:
        # No list of patterns knows every notation, such as 120/80 or 3 mars 2024.
        doubtful = set(filter(_HAS_NUMBER_OR_DATE.search, short))
        if len(doubtful) > max(len(values) // 2, 7):
            row = next(row for row, cell in enumerate(cells) if cell in doubtful)
            warnings.warn(
                f"{sheet.place(row, name)}: {cells[row]!r:.40} may be a number or a date, but each "
                f"value of the column is a category. Write plain numbers; or {WAYS_OUT}"
            )
        return
    row = next(row for row, cell in enumerate(cells) if cell in wrong)
    raise InputError(
        f"{sheet.place(row, name)}: {cells[row]!r:.40} {kind}, so each value of the column "
        f"would be a category. {advice}; or {WAYS_OUT}"
    )


def _are_measured(quantities: dict[str, re.Match[str]], has_gaps: bool) -> bool:
    """Unlike codes such as 3G, 4G and 5G, or the seats 1A to 30F."""
    units = {match["unit"] for match in quantities.values()}
    has_fraction = any(re.search("[.,]", match["number"]) for match in quantities.values())
    are_seats = not has_fraction and {"a", "b"} <= {unit.lower() for unit in units}
    # Measurements share a few units. In codes, the letters vary as much as the digits.
    values_per_unit = len(quantities) / len(units)
    units_vary = len(units) > 1 and (
        values_per_unit <= 2 if len(units) > 2 else values_per_unit < 2
    )
    if are_seats or (units_vary and not all(map(_UNIT.fullmatch, units - {""}))):
        return False
    if has_gaps or has_fraction:
        return len(quantities) >= 2
    has_known_unit = any(map(_UNIT.fullmatch, units - {"G"}))
    return len(quantities) >= (3 if has_known_unit else 6)


def category_names(sheet: Sheet, name: str, case_sensitive: bool | None) -> dict[str, str]:
    """For each distinct cell, a name that it shares with the other spellings of its category."""
    cells = sheet.columns[name].tolist()
    exact = {cell: unicodedata.normalize("NFC", cell) for cell in dict.fromkeys(cells)}
    if case_sensitive:
        return exact
    names = {cell: folded(cell) for cell in exact}
    first = {names[cell]: cell for cell in reversed(exact)}
    merged = [cell for cell in exact if exact[cell] != exact[first[names[cell]]]]
    if merged and case_sensitive is None:
        codes = [cell for cell in merged if _may_be_a_code(names[cell])]
        cell = (codes or merged)[0]
        pair = (
            f"{sheet.place(cells.index(cell), name)}: {cell!r:.40} and "
            f"{first[names[cell]]!r:.40} differ only in letter case"
        )
        advice = "Set case_sensitive to true to keep them apart, or to false to merge them."
        if codes:
            raise InputError(f"{pair}, and may be one category or two. {advice}")
        warnings.warn(f"{pair}, and count as one category. {advice}")
    return names


def _may_be_a_code(text: str) -> bool:
    """Case has a meaning in genotypes, ratings, units and elements: Aa, AaBb, Aaa, mW, Co."""
    if len(text) > _MAX_LENGTH or is_missing(text):
        return False
    if len(text) > 1 and binary_label(text) is not None:
        return False
    return sum(map(str.isalpha, text)) < 3 or bool(_DOUBLED_LETTERS.fullmatch(text))
