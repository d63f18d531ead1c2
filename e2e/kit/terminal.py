"""A real terminal: a tmux server of the test's own, with one shell in it."""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence

from .packages import require
from .paths import GPUSLICE
from .place import Place, Variables
from .waiting import PATIENCE, wait_until

BASH = ("bash", "--norc", "--noprofile")
PROMPT = "ready>"


class Terminal:
    def __init__(
        self,
        place: Place,
        width: int = 100,
        height: int = 30,
        shell: Sequence[str] = BASH,
        env: Variables | None = None,
    ) -> None:
        # A socket's path must be short, which those of pytest are not.
        self.home = tempfile.TemporaryDirectory(prefix="tmux")
        self._tmux = (require(shutil.which("tmux"), "tmux"), "-u", "-S", f"{self.home.name}/socket")
        variables = {
            "HOME": self.home.name,
            "LANG": "C.UTF-8",
            "PATH": f"{GPUSLICE.parent}:{place.environment['PATH']}",
            "PS1": f"{PROMPT} ",
            **(env or {}),
        }
        place.start(*self._tmux, "-f", "/dev/null", "-D", env=variables)
        asking = [*self._tmux, "-N", "show-options", "-g"]
        wait_until(lambda: subprocess.run(asking, capture_output=True).returncode == 0, "tmux to start")
        size = ("-x", width, "-y", height, "-c", self.home.name)
        place.output(*self._tmux, "new-session", "-d", *size, "--", *shell, env=variables)
        self.await_text(PROMPT)

    def tmux(self, *arguments: object) -> str:
        return subprocess.check_output([*self._tmux, *map(str, arguments)], text=True, timeout=PATIENCE)

    def text(self) -> str:
        return self.tmux("capture-pane", "-p")

    def ask(self, variable: str) -> str:
        """One of tmux's variables, such as `alternate_on`."""
        return self.tmux("display-message", "-p", f"#{{{variable}}}").strip()

    def press(self, *keys: str) -> None:
        self.tmux("send-keys", *keys)

    def type(self, text: str) -> None:
        self.press("-l", "--", text)

    def enter(self, line: str) -> None:
        self.type(line + "\n")

    def resize(self, width: int, height: int) -> None:
        self.tmux("resize-window", "-x", width, "-y", height)

    def await_match(self, pattern: str) -> re.Match[str]:
        """The first match of a regular expression on the screen."""
        return wait_until(
            lambda: re.search(pattern, self.text(), re.MULTILINE), lambda: f"{pattern!r} in\n{self.text()}"
        )

    def await_text(self, text: str) -> None:
        self.await_match(re.escape(text))
