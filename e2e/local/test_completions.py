"""Completions, tried by pressing Tab in each shell."""

import re
import shutil
from pathlib import Path

import pytest
from kit.packages import require
from kit.terminal import BASH, PROMPT, Terminal

BASH_COMPLETION = Path("/usr/share/bash-completion/bash_completion")
# Each shell, and the line that docs/commands.md gives for it, after what its usual start-up files do.
SHELLS = {
    "bash": (BASH, "source <(gpuslice completions bash)"),
    "bash-completion": (BASH, f"source {BASH_COMPLETION}; source <(gpuslice completions bash)"),
    "zsh": (("zsh", "-f"), "autoload compinit; compinit -uD; source <(gpuslice completions zsh)"),
    "fish": (
        (
            "fish",
            "-N",
            "-C",
            f"set fish_autosuggestion_enabled 0; function fish_prompt; echo '{PROMPT} '; end",
        ),
        "gpuslice completions fish | source",
    ),
}
COMPLETED = {
    "gpuslice doc": "gpuslice doctor",
    # `stage` is hidden, and would make this ambiguous.
    "gpuslice sta": "gpuslice status",
    "gpuslice run --memo": "gpuslice run --memory",
    "gpuslice run --reclaim pro": "gpuslice run --reclaim processes",
    "gpuslice reclaim --depth sh": "gpuslice reclaim --depth shrink",
    "gpuslice completions fi": "gpuslice completions fish",
    "gpuslice doctor sha512s": "gpuslice doctor sha512sum",
    "gpuslice run --memory 4Gi -- sha512s": "gpuslice run --memory 4Gi -- sha512sum",
    "gpuslice run --memory 4Gi -- cat tra": "gpuslice run --memory 4Gi -- cat train.py",
}


@pytest.mark.parametrize("name", SHELLS)
def test_tab_completes_commands_flags_values_and_the_command_of_a_run(host, name):
    shell, loading = SHELLS[name]
    require(BASH_COMPLETION.exists() if name == "bash-completion" else shutil.which(name), name)
    terminal = Terminal(host, shell=shell)
    terminal.enter(f"{loading}; touch train.py; echo loaded")
    terminal.await_match(f"^loaded\n{PROMPT}")
    for typed, completed in COMPLETED.items():
        terminal.type(f"{typed}\t")
        terminal.await_match(f"^{PROMPT} {re.escape(completed)}=?$")
        terminal.press("C-u")


def test_another_shell_is_refused_with_the_choices(host):
    done = host.gpuslice("completions", "tcsh")
    assert (done.returncode, done.stdout) == (2, "")
    assert "bash, zsh, fish" in done.stderr
