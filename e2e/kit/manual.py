"""The examples in the manual, so that tests run what a reader would copy."""

from __future__ import annotations

import re

from .paths import ROOT


def examples(page: str, language: str = "") -> list[str]:
    """The fenced blocks of one language in a page under `docs/`."""
    blocks = re.findall(r"^```(\w*)\n(.*?)^```$", (ROOT / "docs" / page).read_text(), re.M | re.S)
    return [text for kind, text in blocks if kind == language]
