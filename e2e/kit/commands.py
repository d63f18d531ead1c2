"""Runs this machine's own programs, such as kubectl, in the environment of the tests."""

from __future__ import annotations

import subprocess
from pathlib import Path

# Starts a command that may mount what it likes, unseen by any other.
OWN_MOUNTS = ("unshare", "--user", "--map-root-user", "--mount")


class Refused(Exception):
    """A program failed. The message is what it printed."""


def output(*command: str | Path, stdin: str = "") -> str:
    result = subprocess.run(command, input=stdin, capture_output=True, text=True)
    if result.returncode != 0:
        raise Refused(result.stderr or result.stdout)
    return result.stdout
