"""The shell on a real pseudo-terminal, and what an emulator makes of its output."""

import fcntl
import os
import select
import struct
import subprocess
import termios
import time

import pyte

from tests.cli.command import COMMAND

ROWS, COLUMNS = 30, 110
UP, CTRL_C, CTRL_D, CTRL_L, CTRL_R = "\x1b[A", "\x03", "\x04", "\x0c", "\x12"


class Screen:
    def __init__(self, folder, *arguments):
        self._keyboard, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("HHHH", ROWS, COLUMNS, 0, 0))
        modes = termios.tcgetattr(device)
        modes[3] &= ~termios.ECHO  # Or a late answer to "where is the cursor?" would show between two prompts.
        termios.tcsetattr(device, termios.TCSANOW, modes)
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *COMMAND, *arguments],
            cwd=folder,
            env=os.environ | {"HOME": str(folder), "TERM": "xterm", "NO_COLOR": ""},
            stdin=device,
            stdout=device,
            stderr=device,
        )
        os.close(device)
        self.received = b""
        self.cells = pyte.Screen(COLUMNS, ROWS)
        self.cells.write_process_input = self.type
        self._emulator = pyte.ByteStream(self.cells)
        self.await_prompt()

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.cells.display).rstrip()

    def type(self, keys):
        os.write(self._keyboard, keys.encode())

    def until(self, condition):
        deadline_s = time.monotonic() + 60
        while not condition(self.text):
            assert time.monotonic() < deadline_s, self.text
            if select.select([self._keyboard], [], [], 0.1)[0]:
                data = os.read(self._keyboard, 1 << 16)
                self.received += data
                self._emulator.feed(data)
        return self.text

    def expect(self, words):
        return self.until(lambda text: words in text)

    def await_prompt(self):
        return self.until(lambda text: text.endswith("rsqldb>"))

    def clear(self):
        self.type(CTRL_L)
        self.until(lambda text: text == "rsqldb>")

    def run(self, keys):
        """Gives the screen once the next prompt is there."""
        self.clear()
        self.type(f"{keys}\r")
        return self.until(lambda text: text.endswith("\nrsqldb>"))

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._keyboard)
