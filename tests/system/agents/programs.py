"""How the model and the user speak to each of the three programs."""

import json

from tests.system.agents.providers import ASIDE, Call


class Program:
    """Its `edit` and `shell` return steps, and `turn` makes of those the model's script for one prompt."""

    unattended = ()
    """The arguments with which it does a job without asking."""
    answers = ""
    """The input that it needs even so."""

    def turn(self, steps, last_words):
        return [*steps, last_words]

    def converse(self, screen, prompt, last_words):
        screen.enter(prompt)
        screen.expect(last_words)

    def quit(self, screen):
        screen.enter("/exit")


class Claude(Program):
    name, provider, variable = "claude", "anthropic", "ANTHROPIC_API_KEY"
    unattended = ("--permission-mode=acceptEdits", "--allowedTools=Bash,WebFetch,WebSearch")
    resume = ("--continue",)

    def edit(self, path, old, new):
        change = {"file_path": str(path), "old_string": old, "new_string": new}
        return [Call("Read", {"file_path": str(path)}), Call("Edit", change)]

    def shell(self, command):
        return [Call("Bash", {"command": command})]

    def headless(self, prompt, resume=False):
        return [*self.unattended, *self.resume * resume, "--print", prompt]

    def start(self, screen, is_first=True):
        if is_first:
            screen.choose("Yes, I trust this folder")
        screen.expect(r"shift\+tab to cycle")

    def compact(self, screen, model):
        model.script.append(ASIDE)  # It asks for its summary with all of its tools, as in a turn.
        screen.enter("/compact")
        screen.expect("Compacted")


class Codex(Program):
    name, provider, variable = "codex", "openai", "OPENAI_API_KEY"
    resume = ("resume", "--last")

    def tool(self, name, arguments):
        """Its default model calls every tool from JavaScript."""
        return [Call("exec", f"text(await tools.{name}({json.dumps(arguments)}))")]

    def edit(self, path, old, new):
        patch = f"*** Begin Patch\n*** Update File: {path.name}\n@@\n-{old}\n+{new}\n*** End Patch"
        return self.tool("apply_patch", patch)

    def shell(self, command):
        return self.tool("exec_command", {"cmd": command, "yield_time_ms": 30000})

    def headless(self, prompt, resume=False):
        return ["exec", *self.resume * resume, prompt]

    def start(self, screen, is_first=True):
        if is_first:
            screen.answer("Trust this folder")
        screen.expect(r"GPT-\S+ \w+ · ")

    def compact(self, screen, model):
        """It shows a turn's last words before the turn has ended, and until then it refuses the command."""
        screen.enter_until("/compact", "Context compacted", unless="is disabled while a task is in progress")


class Aider(Program):
    """It has no tools. It finds edits and commands in the model's text, and asks before it runs a command."""

    name, provider, variable = "aider", "openai", "OPENAI_API_KEY"
    unattended, resume = ("app.py",), ("--restore-chat-history",)
    answers = "y\ny\n"  # Even --yes-always does not let it run a command.

    def edit(self, path, old, new):
        return [f"{path.name}\n```\n{'<' * 7} SEARCH\n{old}\n{'=' * 7}\n{new}\n{'>' * 7} REPLACE\n```"]

    def shell(self, command):
        return [command]

    def turn(self, steps, last_words):
        edits = [step for step in steps if "SEARCH" in step]
        commands = "".join(f"{step}\n" for step in steps if step not in edits)
        return ["\n\n".join([*edits, f"```bash\n{commands}```" if commands else "", last_words])]

    def headless(self, prompt, resume=False):
        return [*self.unattended, *self.resume * resume, "--message", prompt]

    def start(self, screen, is_first=True):
        screen.expect(r"^\w*>\Z")

    def converse(self, screen, prompt, last_words):
        super().converse(screen, prompt, last_words)
        screen.answer(r"Run shell commands?\?.*:\Z", "y\r")
        screen.answer(r"Add command output to the chat\?.*:\Z", "y\r")
        self.start(screen)


CLAUDE, CODEX, AIDER = PROGRAMS = Claude(), Codex(), Aider()
