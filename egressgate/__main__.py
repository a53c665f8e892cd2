"""Where the `egressgate` command starts."""

import os
import sys


def main() -> None:
    match sys.argv[1:]:
        # Job control needs the terminal's own process, and a file for --refusals may be one of our descriptors.
        case ["sandbox", "exec", name, *rest] if not (os.isatty(0) or any(each.startswith("--ref") for each in rest)):
            from egressgate.netpolicy.sandbox.delegation import delegate

            if all((sys.stdin, sys.stdout, sys.stderr)) and (status := delegate(name)) is not None:
                os._exit(status)
    from egressgate import cli

    cli.main()


if __name__ == "__main__":
    main()
