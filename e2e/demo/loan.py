"""Tells the story of a loan between two runs, which are promised all of the card between them."""

from __future__ import annotations

import subprocess
import sys

BUDGET_MIB, DATA_MIB, CONTEXT_ROOM_MIB = 1024, 2048, 768


class Run:
    def __init__(self, program: str, *flags: str) -> None:
        command = ["gpuslice", "run", *flags, "--", sys.executable, program]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def ask(self, line: object = "") -> str:
        assert self.process.stdin and self.process.stdout
        print(line, file=self.process.stdin, flush=True)
        return str(self.process.stdout.readline()).strip() or sys.exit("The program failed.")

    def end(self) -> None:
        self.process.communicate()


def tell(text: str) -> None:
    """Says it, and shows the lines of `gpuslice status` that are about the card."""
    status = subprocess.run(["gpuslice", "status"], check=True, capture_output=True, text=True).stdout
    print(text, status.partition("\nfor one run")[0], sep="\n", end="\n\n", flush=True)


def main(free_mib: int) -> None:
    rest = free_mib - BUDGET_MIB
    trainer = Run("trainer.py", f"--memory={rest}Mi", "--lend=true")
    notebook = Run("notebook.py", f"--memory={BUDGET_MIB}Mi", "--memory-limit=4Gi")
    trainer.ask(1)
    before = notebook.ask(DATA_MIB)
    tell(
        f"1. A notebook with a budget of {BUDGET_MIB} MiB loads {DATA_MIB} MiB, which an idle trainer lends."
    )
    seconds = trainer.ask(rest - CONTEXT_ROOM_MIB)
    tell(f"2. The trainer asks for its own memory, and has it in {seconds} s. The notebook makes room.")
    trainer.end()
    if notebook.ask() != before:
        sys.exit("The notebook's data has changed.")
    print("3. The trainer ends. The notebook's next cell finds its data as it was.")
    notebook.end()


# Asking takes a context, which must be gone before the story begins.
ask_the_card = [sys.executable, "-c", "import torch; print(torch.cuda.mem_get_info()[0] >> 20)"]
main(int(subprocess.run(ask_the_card, check=True, stdout=subprocess.PIPE).stdout))
