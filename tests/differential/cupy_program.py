"""A CuPy program that compiles on request, with the same input and output as bare_nvrtc.py."""

import io
import json
import os
import sys

from cupy.cuda import compiler

# CuPy memoizes this function for each device, which would need a GPU.
compiler._get_arch_for_options_for_nvrtc = compiler._get_arch_for_options_for_nvrtc.__wrapped__


def compile_it(source, name, options, emit, log):
    if options[-1] == "--device-as-default-execution-space":  # CuPy adds this and the target
        arch = options[-2].rpartition("_")[2]
        return compiler.compile_using_nvrtc(
            source, options[:-2], arch, os.path.basename(name), None, log, not name
        )[0]
    method = emit.removesuffix("ir")
    return compiler._NVRTCProgram(source, name, method=method).compile(options, log)[0]


for line in sys.stdin:
    call, log = json.loads(line), io.StringIO()
    os.chdir(call["cwd"])
    try:
        binary = compile_it(call["source"], call["name"], (*call["options"],), call["emit"], log)
        answer = {"binary": binary.hex(), "log": log.getvalue()}
    except compiler.CompileException as error:
        answer = {"binary": None, "log": error.get_message()}
    print(json.dumps(answer), flush=True)
