"""A process that a test talks to, line by line."""

import contextlib
import os
import select
import signal
import subprocess
import tempfile

from .waiting import PATIENCE


class Child:
    def __init__(self, command, environment, **options):
        self._errors = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (closed by `dispose`)
        self._unread = b""
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env=environment,
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,
            **options,
        )
        self.pid = self.process.pid

    @property
    def errors(self):
        """All that it has written to standard error."""
        return os.pread(self._errors.fileno(), 1 << 20, 0).decode(errors="replace")

    def send(self, line=""):
        self.process.stdin.write(f"{line}\n".encode())

    def has_spoken(self, patience=0):
        return b"\n" in self._unread or bool(select.select([self.process.stdout], [], [], patience)[0])

    def _read_more(self):
        ready = select.select([self.process.stdout], [], [], PATIENCE)[0]
        assert ready, f"pid {self.pid} said nothing for {PATIENCE} s\n{self.errors}"
        more = self.process.stdout.read(1 << 16)
        self._unread += more
        return more

    def line(self):
        while b"\n" not in self._unread:
            assert self._read_more(), f"pid {self.pid} ended with {self.wait()}\n{self.errors}"
        line, self._unread = self._unread.split(b"\n", 1)
        return line.decode()

    def ask(self, line=""):
        self.send(line)
        return self.line()

    def wait(self):
        return self.process.wait(PATIENCE)

    def finish(self):
        """Closes its input, reads its output to the end, and waits for it."""
        self.process.stdin.close()
        while self._read_more():
            pass
        status = self.wait()
        return subprocess.CompletedProcess(self.process.args, status, self._unread.decode(), self.errors)

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.wait()

    def dispose(self):
        """Ends it and its process group."""
        # Once it has been waited for, its number may be someone else's.
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGCONT)
                os.killpg(self.pid, signal.SIGKILL)
            self.wait()
        for stream in (self.process.stdin, self.process.stdout, self._errors):
            stream.close()
