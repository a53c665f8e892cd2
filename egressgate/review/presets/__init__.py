"""The rules that `egressgate allow` writes. They are plain text, for their owner to read and change afterwards."""

import re
from string import Template

from egressgate.proxy.common.errors import SetupError
from egressgate.review.editing import Addition
from egressgate.review.presets import github, models

_REPOSITORY = re.compile(r"(?:https://github\.com/)?([A-Za-z0-9][\w-]*/(?!\.\.?\Z)[\w.-]+?)(?:\.git)?/?", re.ASCII)
PRESETS = github.PRESETS | models.PRESETS


def preset(name: str, argument: str | None) -> Addition:
    if (template := PRESETS.get(name.lower())) is None:
        raise SetupError(f"There is no preset {name!r}. The presets are {', '.join(PRESETS)}.")
    if "$repo" not in template.rules[0]:
        if argument:
            raise SetupError(f"The preset {name} takes no argument. Remove {argument!r}.")
        return template
    if not (match := _REPOSITORY.fullmatch(argument or "")):
        raise SetupError(f"The preset {name} needs one repository, as in `--preset {name} acme/app`.")
    rules, tests = ([Template(text).substitute(repo=match[1]) for text in texts] for texts in template[:2])
    return template._replace(rules=rules, tests=tests)
