"""What `doctor` reports. The values appear in JSON: don't rename them."""

from enum import StrEnum
from typing import NamedTuple


class Health(StrEnum):
    """How `doctor` rates a finding. Only a fault makes it fail."""

    OK = "ok"
    NOTE = "note"
    FAULT = "fault"


class Finding(NamedTuple):
    """One line of `doctor`."""

    subject: str
    status: Health
    detail: str
    remedy: str | None = None
