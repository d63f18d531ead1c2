"""Builds the C programs, each once."""

import subprocess

from .paths import DRIVER, PROGRAMS

# Keeps a library in the NEEDED list, in the order given, whether or not a symbol of its is used.
KEEP_ALL = "-Wl,--no-as-needed"
SHARED = ("-shared", "-fPIC")


class Compiler:
    def __init__(self, folder):
        self._folder = folder
        self._built = {}

    def __call__(self, source, *options, name=None):
        """The path of programs/SOURCE.c, built with these options."""
        key = (source, options, name)
        if key not in self._built:
            folder = self._folder.mktemp(source)
            output = folder / (name or source)
            command = [
                "cc",
                "-D_GNU_SOURCE",
                "-O1",
                "-Wall",
                "-Werror",
                "-o",
                output,
                PROGRAMS / f"{source}.c",
            ]
            libraries = [] if "-static" in options else ["-ldl", "-lpthread"]
            subprocess.run(
                [*command, f"-L{DRIVER}", f"-Wl,-rpath-link,{DRIVER}", KEEP_ALL, *options, *libraries],
                check=True,
            )
            self._built[key] = output
        return self._built[key]
