"""A reader who follows a page in one shell, and checks that each command prints what the page shows.

- A code block whose first line is a comment with a path, such as `# teams/ml.yaml`, is saved as that file.
- The commands of an `sh` block must succeed.
- In a `console` block, a command follows `$ ` and its output comes below it. There, `...` stands for any text within a
  line, or for any number of lines if it is alone on its own. The amount of space between words does not matter.
"""

import os
import re
import signal
import subprocess
from contextlib import suppress

from tests.lab.process import BIN, ROOT
from tests.lab.waiting import eventually

_MACHINES_OWN = "egressgate: This sandbox has no limit on"
"""Whether this warning is printed depends on the machine's cgroups, so no page shows it."""


def code_blocks(page):
    """Return the language and text of each code block, by the title of its section."""
    _, *parts = re.split(r"^## (?:\d+\. )?(.*)\n", f"## Top\n{page}", flags=re.M)
    found = (re.findall(r"^```(\w*)\n(.*?)^```", body, re.S | re.M) for body in parts[1::2])
    return {title: blocks for title, blocks in zip(parts[::2], found, strict=True) if blocks}


def shows(shown, printed):
    def lines(text):
        return [" ".join(line.split()) for line in text.splitlines() if line.strip() and _MACHINES_OWN not in line]

    patterns = (
        r"(?:.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n" for line in lines(shown)
    )
    return bool(re.fullmatch("".join(patterns), "".join(f"{line}\n" for line in lines(printed))))


class Reader:
    """`shell` is the command that starts bash as the reader. `replace` maps text of the page to the tests' own."""

    def __init__(self, page, shell, folder, environment, scratch, replace=()):
        text = (ROOT / page).read_text()
        for old, new in dict(replace).items():
            assert old in text
            text = text.replace(old, new)
        self.unread, self.folder = code_blocks(text), folder
        self._output = scratch / "output"
        with self._output.open("ab") as output:
            self._shell = subprocess.Popen(
                shell,
                cwd=folder,
                env=environment | {"PATH": f"{BIN}:{environment['PATH']}"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
                start_new_session=True,
            )

    def follow(self, section, ready=(), repeat=()):
        """Do all that a section says.

        A person types slowly, and a test does not. So after a command that contains a key of `ready`, this waits until
        that key's function returns true. A command that contains a text of `repeat` is run until its output is right.
        """
        for language, text in self.unread.pop(section):
            if file := re.match(r"# ([\w./-]+)\n", text):
                self.run(f"cat > {file[1]} <<'END OF FILE'\n{text}END OF FILE")
                continue
            assert language in ("sh", "console"), text
            for command, shown in commands_in(language, text):
                if shown is None:
                    self.run(command)
                else:
                    self._expect(command, shown, patient=any(part in command for part in repeat))
                for part, is_ready in dict(ready).items():
                    if part in command:
                        eventually(is_ready, 60)

    def take(self, section):
        """Return the text of a section's blocks, for a test that has to follow them in its own way."""
        return [text for _, text in self.unread.pop(section)]

    def run(self, command):
        status, printed = self._type(command)
        assert status == 0, f"$ {command}\n{printed}"
        return printed

    def close(self):
        with suppress(ProcessLookupError):
            os.killpg(self._shell.pid, signal.SIGKILL)
        self._shell.communicate()

    def _expect(self, command, shown, patient):
        def is_right():
            nonlocal status, printed
            status, printed = self._type(command)
            return shows(shown, printed)

        status = printed = None
        with suppress(AssertionError):
            eventually(is_right, 60 if patient else 0)
        assert shows(shown, printed), f"$ {command}\n{printed}\nBut the page shows:\n{shown}"
        assert shown or status == 0, f"$ {command}\nexited {status}"

    def _type(self, command):
        start = self._output.stat().st_size
        print(f"{{ {command}\n}} </dev/null >&2; echo $?", file=self._shell.stdin, flush=True)
        status = self._shell.stdout.readline()
        printed = self._output.read_bytes()[start:].decode()
        assert status, f"$ {command}\nended the shell:\n{printed}"
        return int(status), printed


def commands_in(language, text):
    """Return each command with the output that is shown for it, if any. A command goes on after a backslash."""
    command = r"((?:.*\\\n)*.+)\n"
    if language == "sh":
        return [(each, None) for each in re.findall(command, text)]
    return re.findall(rf"^\$ {command}((?:(?!\$ ).*\n)*)", text, re.M)
