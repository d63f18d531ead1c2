"""Sizes, and how figures are printed."""

MIB = 1 << 20
GIB = 1 << 30


def mib(size: float) -> str:
    return f"{size / MIB:,.0f} MiB"


def verdict(value: float, at_most: float) -> str:
    return "met" if value <= at_most else "MISSED"
