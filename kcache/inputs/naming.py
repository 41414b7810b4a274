"""What a source that has no file is called."""

import re

_KERNEL_NAME = re.compile(r"__global__\s+(?:\w+\s+|__\w+\s*\([^)]*\)\s*){0,16}?(?!__)(\w+)\s*\(")


def first_kernel(source: str) -> str:
    match = _KERNEL_NAME.search(source)
    return match[1] if match else "kernel"
