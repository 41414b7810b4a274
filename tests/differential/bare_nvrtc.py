"""The oracle: NVRTC, called with the caller's own arguments. It imports nothing of kcache's.

    python bare_nvrtc.py LIBRARY

It reads a call from each line of its input, and writes a line with the answer.
"""

import ctypes
import glob
import json
import os
import sys

OUTPUTS = {"cubin": "CUBIN", "ptx": "PTX", "ltoir": "LTOIR"}


def strings(values):
    return (ctypes.c_char_p * len(values))(*map(os.fsencode, values))


def compile_it(nvrtc, source, name, options, emit, headers):
    def fetch(what):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return buffer.raw

    program = ctypes.c_void_p()
    arguments = (len(headers), strings(list(headers.values())), strings(list(headers)))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), *strings([source, name]), *arguments)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), strings(options))
    binary = None if failed else fetch(OUTPUTS[emit]).hex()
    log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return {"binary": binary, "log": log}


def main(library):
    nvrtc = ctypes.CDLL(library)
    for companion in glob.glob(f"{os.path.dirname(library)}/libnvrtc-builtins.so.*"):
        ctypes.CDLL(companion)
    for line in sys.stdin:
        call = json.loads(line)
        os.chdir(call.pop("cwd"))
        print(json.dumps(compile_it(nvrtc, **call)), flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
