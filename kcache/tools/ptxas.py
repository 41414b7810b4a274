"""The options of ptxas and its report on each kernel, which are the same under every tool."""

import re
from collections.abc import Iterable

HARMLESS_OPTION = (
    r"(-v|--verbose|-w|-O=?\d|--opt-level=\d|-Werror|--?warn[\w-]*|--disable-[\w-]+"
    r"|--?(d[ls]cm|f[ls]cm|(def|force)-(load|store)-cache|maxrregcount|fmad|register-usage-level"
    r"|allow-expensive-optimizations|minnctapersm|maxntid)=\w+(,\d+)*)"
)
HARMLESS_OPTIONS = rf"--ptxas-options= *{HARMLESS_OPTION}([, ]+{HARMLESS_OPTION})*"
VERBOSE = "--ptxas-options=--verbose"

# What --verbose adds to the log. Remarks with a number, such as (C7510), are there without it.
_REPORT = r"(?m)^(?:ptxas info (?! *: \(C\d)|(?:ptxas +\.)? +\d+ bytes stack frame).*\n"
_ASKS_FOR_IT = r"--resource-usage|--ptxas-options=(.*[\s,])?(-v|--verbose)([\s,].*)?"


def split_off_report(log: str, options: Iterable[str]) -> tuple[str, str]:
    """Return the log as `options` alone would give it, and ptxas's resource report from it.

    kcache adds `VERBOSE` to get the report. It stays in the log only if `options` ask for it too.
    """
    is_wanted = any(re.fullmatch(_ASKS_FOR_IT, option) for option in options)
    return log if is_wanted else re.sub(_REPORT, "", log), "".join(re.findall(_REPORT, log))
