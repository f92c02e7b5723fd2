"""Answers that a spreadsheet has altered, so that no right reply would match them."""

import re

from plumbing.messages import say

# How the months start, in English and in other western languages.
MONTHS = "jan ene feb fév mar mär mrz apr abr avr may mai jun jui jul aug ago aoû sep set oct okt"
MONTHS += " out nov dec déc dez dic"
MONTH = rf"(?:{'|'.join(MONTHS.split())})[^\W\d]*\.?"
DATE = re.compile(  # what 1/2 becomes
    rf"""
      (?! \d [-.] \d+ [-.] \d\d? $ )                            # not 3-4-5 or 5-12-13, but
      (\d{{4}} | [0-3]?\d) ([-/.]) [0-3]?\d \2 (\d{{4}} | \d\d?) ([ T] \d\d?: .*)?  # 1/2/2026
    | \d\d? ([-/]|\.\ ?) {MONTH} ([-/ ] \d+)?                   # 2-Jan
    | {MONTH} [-/] \d+                                          # Mar-32
    | \d+月\d+日
    """,
    re.VERBOSE | re.IGNORECASE,
)
ERROR = re.compile(r"#[^\d\s]+(0?[!?])?|Err:\d+")  # such as #N/A and #DIV/0!
ROUNDED = re.compile(r"-?\d\.\d+E\+\d+")
DECIMAL_COMMA = re.compile(
    r"""
    [^\d(\[{]*                                    # a sign or a currency, and not the ( of a point
    (?! [1-9]\d{0,2} \{?,\}? \d{3} (?!\d) )       # 1,250 is taken for a thousand and more
    \d+ ([.\s'] \d{3})* (,|\{,\}) \d+ \D*         # 1.250,50 and any unit
    """,
    re.VERBOSE,
)
SIGNS = {"decimal comma": DECIMAL_COMMA, "date": DATE, "error": ERROR, "rounding": ROUNDED}
# In a file with semicolons, which is what a decimal comma forces, even 1,250 is in doubt.
WITH_SEMICOLONS = {"decimal comma": re.compile(r"-?[1-9]\d{0,2},\d{3}")}


class SheetRow(dict):
    """A row of a CSV or TSV file, which a spreadsheet may have saved."""


def warn_of_altered(answers: list[str], source: str, signs: dict[str, re.Pattern] = SIGNS) -> None:
    for what, pattern in signs.items():
        odd = list(filter(pattern.fullmatch, answers))
        if odd:
            say(
                f"Warning: {len(odd):,} answer(s) in {source}, such as {odd[0]}, may hold a "
                f"spreadsheet's {what}. They are used as written: check them."
            )
