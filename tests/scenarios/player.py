"""Plays scenarios against NVRTC and nvJitLink. It imports nothing of kcache's.

    python player.py NVRTC NVJITLINK ROOT < scenarios.json > transcripts.json

Each scenario runs in a fork, in a new folder at ROOT. Its transcript is all that went to stdout and
stderr: a line for each call, and whatever the libraries wrote. It is null if the fork crashed.
"""

import ctypes
import hashlib
import json
import os
import re
import shutil
import signal
import sys

UNTOUCHED, UNSET_SIZE = b"\xaa", 777_777_777


def strings(words):
    return (ctypes.c_char_p * len(words))(*map(os.fsencode, words))


class Player:
    """Has a method for each kind of step. A program or a link is known by a number."""

    def __init__(self, nvrtc, linker, root):
        self.arguments, self.root = [nvrtc, linker, root], root
        self.nvrtc, self.linker = ctypes.CDLL(nvrtc), ctypes.CDLL(linker)
        for name in os.listdir(folder := os.path.dirname(nvrtc)):
            if name.startswith("libnvrtc-builtins.so."):  # NVRTC 13.0 does not look there itself
                ctypes.CDLL(f"{folder}/{name}")
        self.handles, self.outputs = {}, {}

    def play(self, steps):
        for name, *arguments in json.loads(json.dumps(steps).replace("$ROOT", self.root)):
            result = getattr(self, name)(*arguments)
            os.write(1, f"{name} {str(arguments)[:60]!a}: {result!a}\n".encode())

    def function(self, name):
        if name.startswith("nvrtc"):
            return getattr(self.nvrtc, name, lambda *_: "absent")
        return getattr(self.linker, name, None) or self.linker[f"__{name}_12_0"]

    def create(self, number, source, name, headers):
        self.handles[number] = ctypes.c_void_p()
        name = None if name is None else os.fsencode(name)
        in_memory = (len(headers), strings(list(headers.values())), strings(list(headers)))
        address = ctypes.byref(self.handles[number])
        return self.nvrtc.nvrtcCreateProgram(address, os.fsencode(source), name, *in_memory)

    def add_expression(self, number, expression):
        return self.nvrtc.nvrtcAddNameExpression(self.handles[number], expression.encode())

    def compile(self, number, options):
        return self.nvrtc.nvrtcCompileProgram(self.handles[number], len(options), strings(options))

    def lowered_name(self, number, expression):
        name, function = ctypes.c_char_p(b"untouched"), self.nvrtc.nvrtcGetLoweredName
        return function(self.handles[number], expression.encode(), ctypes.byref(name)), name.value

    def call(self, number, name):
        return self.function(name)(self.handles[number])

    def destroy(self, number, name):
        return self.function(name)(ctypes.byref(self.handles[number]))

    def get(self, number, getter):
        """Shows the bytes past the end too, since a getter may or may not write a NUL there."""
        handle, size = self.handles[number], ctypes.c_size_t(UNSET_SIZE)
        if status := self.function(f"{getter}Size")(handle, ctypes.byref(size)):
            return status, size.value
        buffer = ctypes.create_string_buffer(UNTOUCHED * (size.value + 2))
        status = self.function(getter)(handle, buffer)
        self.outputs[number, getter] = buffer.raw[: size.value]
        if getter.endswith("LTOIR"):  # which differs from one process to the next
            return status, size.value > 0, buffer.raw[size.value :]
        if getter.endswith("Log"):
            return status, size.value - len(buffer.raw.rstrip(UNTOUCHED + b"\0")), buffer.raw
        return status, size.value, hashlib.sha256(buffer.raw).hexdigest()[:16]

    def create_link(self, number, options):
        self.handles[number] = ctypes.c_void_p()
        address = ctypes.byref(self.handles[number])
        return self.function("nvJitLinkCreate")(address, len(options), strings(options))

    def content(self, origin):
        """`origin` is text, or the number and the getter of an earlier output."""
        return origin.encode() if isinstance(origin, str) else self.outputs.get(tuple(origin), b"")

    def add_data(self, number, kind, origin, name):
        """The buffer is overwritten once the call has returned."""
        buffer = ctypes.create_string_buffer(data := self.content(origin))
        arguments = (kind, buffer, ctypes.c_size_t(len(data)), name and name.encode())
        status = self.function("nvJitLinkAddData")(self.handles[number], *arguments)
        if kind == 2:  # nvJitLink itself keeps pointers into the other kinds
            ctypes.memset(buffer, 0, len(data))
        self.outputs[number, id(buffer)] = buffer
        return status

    def add_file(self, number, kind, path):
        return self.function("nvJitLinkAddFile")(self.handles[number], kind, os.fsencode(path))

    def write(self, path, origin):
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(self.content(origin))
        os.utime(path, (0, 0))  # which debug information holds

    def delete(self, path):
        if os.path.exists(path):
            os.unlink(path)

    def chdir(self, folder):
        os.chdir(folder)

    def set_variable(self, name, value):
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})

    def fork(self, steps):
        return in_a_fork(lambda: self.play(steps))

    def spawn(self, steps, variables_at_load):
        """The new process loads the libraries with these variables, and then drops them."""
        command = [sys.executable, "-S", __file__, *self.arguments]
        command.append(json.dumps([steps, list(variables_at_load)]))
        return in_a_fork(lambda: os.execve(command[0], command, os.environ | variables_at_load))


def in_a_fork(function):
    """Raises if it crashes, so that the whole scenario does."""
    if not (pid := os.fork()):
        signal.alarm(100)
        try:
            function()
            ctypes.CDLL(None).fflush(None)
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(pid, 0)[1]:
        raise ChildProcessError


def transcript(player, steps):
    def play():
        for fd in (1, 2):
            os.dup2(output.fileno(), fd)
        os.chdir(player.root)
        player.play(steps)

    shutil.rmtree(player.root, ignore_errors=True)
    os.makedirs(player.root)
    with open(f"{player.root}.transcript", "w+b") as output:
        try:
            in_a_fork(play)
        except ChildProcessError:
            return None
        output.seek(0)
        return steady(output.read().decode("latin-1"))


def steady(text):
    """Remove the output that varies between runs of the bare libraries too."""
    # For the name of an earlier input, nvJitLink prints whatever is in memory that it has freed.
    text = re.sub(r"(first defined in ').*(\n(@E@)? +\. .*)*", r"\1", text)
    text = re.sub(
        r"(Undefined reference to \S+ in \\?').*?(ERROR|\n(?!(@E@)? +\. ))",
        r"\1\2",
        text,
        flags=re.S,
    )
    text = re.sub(r"(?m)^@[EO]@", "", text)  # nvJitLink adds these once it has compiled PTX
    return re.sub(r"(Compile time = |Container created \()[\d.]+", r"\1", text)


def main(nvrtc, linker, root, spawned=None):
    player = Player(nvrtc, linker, root)
    if spawned:
        steps, dropped = json.loads(spawned)
        player.play([["set_variable", name, None] for name in dropped] + steps)
        return
    # This process lives on beside the scenarios, having compiled something, as a server does.
    player.create(-1, "", "server.cu", {})
    player.compile(-1, [])
    json.dump([transcript(player, steps) for steps in json.load(sys.stdin)], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
