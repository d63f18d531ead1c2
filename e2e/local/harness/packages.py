"""Debian packages that a few tests need."""

import os

import pytest


def require(found, package):
    """Returns what was found of a package. With nothing, the test is skipped, but never in CI."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{package} is not installed")
    return found
