"""Fails if the modules of a Rust crate import each other in a cycle. Usage: cycles.py SOURCE_FOLDER...

Modules are compared with their siblings, each together with all that is inside it. A name that a parent only
passes on with `use` counts as the module's that defines it. Test modules are left out.
"""

from __future__ import annotations

import graphlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

Name = tuple[str, ...]

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|\br(#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'""", re.DOTALL
)
TOKEN = re.compile(r"\w+|::|\S")
TEST_ONLY = ["#", "[", "cfg", "(", "test", ")", "]"]


@dataclass
class Crate:
    # What each module's paths spell out, and the names that its `use` items bring in.
    paths: dict[Name, list[Name]] = field(default_factory=dict)
    imports: dict[Name, dict[str, Name]] = field(default_factory=dict)

    def read(self, module: Name, file: Path, folder: Path) -> None:
        self.scan(module, TOKEN.findall(COMMENT_OR_LITERAL.sub(" ", file.read_text())), folder)

    def scan(self, module: Name, tokens: list[str], folder: Path) -> None:
        paths, imports = self.paths.setdefault(module, []), self.imports.setdefault(module, {})
        at = 0
        while at < len(tokens):
            if tokens[at : at + len(TEST_ONLY)] == TEST_ONLY:
                at = end_of_item(tokens, at)
            elif tokens[at] == "mod" and tokens[at + 1].isidentifier():
                name, end = tokens[at + 1], end_of_item(tokens, at)
                if tokens[at + 2] == "{":
                    self.scan((*module, name), tokens[at + 3 : end - 1], folder / name)
                else:
                    file = folder / f"{name}.rs"
                    self.read(
                        (*module, name), file if file.exists() else folder / name / "mod.rs", folder / name
                    )
                at = end
            elif tokens[at] == "use" and tokens[at + 1] != "<":
                end = tokens.index(";", at)
                for alias, path in leaves(tokens[at + 1 : end]):
                    imports[alias] = path
                    paths.append(path)
                at = end
            else:
                start, at = at, at + 1
                while tokens[at : at + 1] == ["::"] and tokens[start].isidentifier():
                    at += 2
                if at > start + 1:
                    paths.append(tuple(tokens[start:at:2]))

    def owner(self, module: Name, path: Name) -> Name | None:
        """The module that defines what `path` names in `module`, or None if another crate does."""
        for index, word in enumerate(path):
            imported = self.imports[module].get(word)
            if word in ("crate", "super", "self"):
                module = {"crate": (), "super": module[:-1], "self": module}[word]
            elif (*module, word) in self.paths:
                module = (*module, word)
            elif imported and imported[0] != word:
                return self.owner(module, (*imported, *path[index + 1 :]))
            else:
                return module if index > 0 else None
        return module

    def cycle(self) -> list[Name]:
        """Modules of which each imports the next, or none."""
        users: dict[Name, set[Name]] = {}
        for module, paths in self.paths.items():
            for used in filter(None, (self.owner(module, path) for path in paths)):
                apart = next((at for at, pair in enumerate(zip(module, used)) if pair[0] != pair[1]), None)
                if apart is not None:
                    users.setdefault(used[: apart + 1], set()).add(module[: apart + 1])
        try:
            graphlib.TopologicalSorter({used: sorted(by) for used, by in sorted(users.items())}).prepare()
        except graphlib.CycleError as error:
            return list(error.args[1])
        return []


def end_of_item(tokens: list[str], start: int) -> int:
    depth = 0
    for at in range(start, len(tokens)):
        depth += (tokens[at] in "{[(") - (tokens[at] in "}])")
        if depth == 0 and tokens[at] in ";}":
            return at + 1
    return len(tokens)


def leaves(tree: list[str]) -> Iterator[tuple[str, Name]]:
    """Each name that a `use` item brings in, with its path."""
    prefixes: list[Name] = [()]
    words: list[str] = []
    for token in [*tree, ","]:
        if token == "{":
            prefixes.append((*prefixes[-1], *words))
            words = []
        elif token in ",}":
            if words:
                path = (*prefixes[-1], *(words[:-2] if "as" in words else words))
                path = path[:-1] if path[-1] == "self" else path
                yield (words[-1] if "as" in words else path[-1]), path
            words = []
            if token == "}":
                prefixes.pop()
        elif token != "::":
            words.append(token)


def main(folders: list[str]) -> int:
    failed = False
    for folder in map(Path, folders):
        crate = Crate()
        crate.read((), folder / ("lib.rs" if (folder / "lib.rs").exists() else "main.rs"), folder)
        if cycle := crate.cycle():
            failed = True
            print(f"{folder}: these modules import each other: {' -> '.join(map('::'.join, cycle))}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
