"""The guides' examples, as they are written, with the demo's stand-in for PyTorch."""

import os
import re
import sys
from pathlib import Path

import pytest
from kit.manual import examples
from kit.paths import GPUSLICE, ROOT


@pytest.fixture
def shell(machine, tmp_path):
    path = os.pathsep.join([str(GPUSLICE.parent), str(Path(sys.executable).parent), os.environ["PATH"]])
    variables = {"PATH": path, "PYTHONPATH": str(ROOT / "e2e/demo/standin"), "PYTHONDONTWRITEBYTECODE": "1"}
    return lambda line: machine.execute("sh", "-c", line, env=variables, cwd=tmp_path)


@pytest.mark.parametrize("command", examples("guides/workstation.md", "sh"), ids=["budget", "limit"])
def test_the_workstations_four_trials_finish(shell, tmp_path, command):
    (tmp_path / "sweep.py").write_text(*examples("guides/workstation.md", "python"))
    done = shell(command)
    assert (done.returncode, done.stdout) == (0, "".join(f"trial {n} is done\n" for n in range(4))), done


def test_a_refusal_says_what_the_guide_shows(shell):
    done = shell(*examples("guides/out-of-memory.md", "sh"))
    assert done.returncode == 1 and examples("guides/out-of-memory.md")[0].strip() in done.stderr, done


def test_every_link_between_pages_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            found = page.parent / target if target else page
            if not found.exists() or (anchor and anchor not in anchors(found)):
                broken.append(f"{page.relative_to(ROOT)}: {target}#{anchor}")
    assert broken == []
