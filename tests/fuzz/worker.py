"""One target under atheris: `python -m tests.fuzz.worker TARGET SECONDS FOLDER`, where FOLDER is for scratch."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["egressgate"]):
    from tests.fuzz.target import FINDINGS
    from tests.fuzz.targets import TARGETS


def main(name, seconds, scratch):
    target, corpus, dictionary = TARGETS[name], Path(scratch, "corpus"), Path(scratch, "words")
    tempfile.tempdir = scratch  # libFuzzer exits without running Python's clean-up.
    corpus.mkdir()
    for number, seed in enumerate([*target.seeds, *map(Path.read_bytes, target.findings)]):
        (corpus / str(number)).write_bytes(seed)
    dictionary.write_text("".join('"' + "".join(f"\\x{byte:02x}" for byte in word) + '"\n' for word in target.words))
    (FINDINGS / name).mkdir(parents=True, exist_ok=True)
    flags = {"max_total_time": seconds, "timeout": 10, "max_len": 4096}
    flags |= {"dict": dictionary, "artifact_prefix": f"{FINDINGS / name}/"}
    atheris.Setup([name, str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())], target.check)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
