"""Debian packages that a few tests need."""

from __future__ import annotations

import os
from typing import TypeVar

import pytest

T = TypeVar("T")


def require(found: T | None, package: str) -> T:
    """Returns what was found of a package. With nothing, the test is skipped, but never in CI."""
    if not found:
        if os.environ.get("CI") == "true":
            pytest.fail(f"{package} is not installed")
        pytest.skip(f"{package} is not installed")
    return found
