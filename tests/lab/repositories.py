"""Git repositories of the tests' own."""

import subprocess

from tests.lab.process import clean_environment


def git(folder, *words):
    settings = (
        "user.name=Someone",
        "user.email=someone@corp.example",
        "safe.directory=*",
        "protocol.file.allow=always",
    )
    flags = [word for setting in (*settings, "init.defaultBranch=main") for word in ("-c", setting)]
    result = subprocess.run(
        ["git", *flags, *map(str, words)], cwd=folder, env=clean_environment(), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def put(folder, files):
    """Write these files. Text is a file's content, and a path is a link's target."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content) if isinstance(content, str) else path.symlink_to(content)
    return folder


def commit(folder, files, *init_flags):
    """Commit these files, ignored or not, in a repository that is made if need be."""
    git(put(folder, files), "init", "--quiet", *init_flags)
    git(folder, "add", "--force", "--", *files)
    git(folder, "commit", "--quiet", "--message", "Add files")
    return folder
