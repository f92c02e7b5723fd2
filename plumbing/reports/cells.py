"""Any value as a table's cell."""

import json
from typing import Any

import pandas as pd


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, default=repr, skipkeys=True, ensure_ascii=False)


def as_number(text: Any) -> Any:
    """One value or a column of them, with NaN for what is no number."""
    return pd.to_numeric(text, errors="coerce")
