"""A template's ports and variables are one string of Docker flags. This module writes and reads it.

Vast's client splits that string at spaces outside quotes, knows no escapes, and strips quotes from
both ends of a value. How its server splits it is not public. So a value is written only in a form
that the client and a shell read alike.
"""

import re
from collections.abc import Mapping

from workergate.errors import SetupError

_VARIABLE = re.compile(r"""-e (\w+)=(?:"([^"]*)"|'([^']*)'|(\S*))""")


def docker_flags(port: int, variables: Mapping[str, str]) -> str:
    assignments = (f"-e {name}={_quoted(name, value)}" for name, value in sorted(variables.items()))
    return " ".join((f"-p {port}:{port}", *assignments))


def variables_in(flags: str) -> dict[str, str]:
    return {name: "".join(forms) for name, *forms in _VARIABLE.findall(flags)}


def _quoted(name: str, value: str) -> str:
    if re.fullmatch(r"[\w@%+=:,./-]+", value, re.A):
        return value
    if not value.isprintable():
        raise SetupError(f"{name} holds a line break or a control character; use one plain line")
    quote, other = "'\"" if re.search(r'["$`\\]', value) else "\"'"
    if quote in value or value.count(other) % 2 or value != value.strip(other):
        raise SetupError(
            f"{name} has quotes that Vast would misread; use one kind of quote, in pairs, and not "
            "at either end of the value, or put the value into the image"
        )
    return f"{quote}{value}{quote}"
