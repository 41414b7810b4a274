"""Play random commands on a store that two users share, and check each pin after every step.

    python pin_player.py SEED STEPS

It needs an empty folder with ci.pem and ci.pub, and prints the counts and the faults as JSON.
"""

import json
import os
import random
import shutil
import signal
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

from pin_programs import PROGRAMS, command, program, resume, start, wait
from users import ALICE, BOB, GROUP

HERE = Path.cwd()
STORE, REMOTE, LOG = HERE / "store", HERE / "remote", HERE / "log"
SIGNED = ("v0", "v1", "v3", "v4")
STEPS_PER_GAME = 50


class Promise(NamedTuple):
    """What a pin must serve: a program, to these users, and if signed also as a trusted layer."""

    program: str
    users: frozenset
    is_signed: bool


class Broken(Exception):
    """The kind of a broken promise."""


def build_releases():
    """Build each program's release from scratch, as CI does, so that no two share a build."""
    for name in PROGRAMS:
        signing = ["--sign=ci.pem"] * (name in SIGNED)
        for work in (
            partial(program, name, f"{name}.jsonl"),
            partial(command, "warm", f"{name}.jsonl", "--arch=90", f"--pin={name}", "--strict"),
            partial(command, "export", f"{name}.kcache", f"--pin={name}", *signing),
        ):
            status = wait(start(work, env={"KCACHE_DIR": f"{HERE}/ci-{name}"}, log=LOG))
            assert status == 0, LOG.read_text()


class Game:
    def __init__(self, rng, counts):
        self.rng, self.counts, self.history = rng, counts, []
        # For each pin, the promises of which one must hold: several after a kill. None is no pin.
        self.pins = {name: [None] for name in (*PROGRAMS, "live")}
        self.pushed = {}  # for each name in the remote, the programs that it may be
        self.stalled, self.last, self.files, self.statuses = None, "", set(), {}
        for folder in (STORE, REMOTE):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            os.chown(folder, -1, os.getegid() if os.geteuid() else GROUP)
            folder.chmod(0o2775)

    def step(self):
        if self.stalled and self.rng.random() < 0.4:
            return self.resume()
        self.user = self.rng.choice([ALICE, BOB])
        busy = self.stalled and self.stalled[1]
        name = self.rng.choice([name for name in self.pins if name != busy])
        content = name if name in PROGRAMS else self.rng.choice([*PROGRAMS])
        moves = {self.warm: 3, self.pull: 3, self.import_: 5, self.push: 2, self.prune: 3}
        moves |= {self.unpin: 4, self.pass_on: 1, self.run: 1}
        return self.rng.choices([*moves], [*moves.values()])[0](name, content)

    def do(self, words, pin=None, becomes=None, env=None, can_fail=True):
        """Run a command, after whose success one of the promises `becomes` must hold for `pin`."""
        env = {"KCACHE_DIR": str(STORE), **(env or {})}
        if self.rng.random() < 0.3:
            env |= {"KCACHE_AUTO_PRUNE": "1", "KCACHE_MAX_SIZE": "1K"}
        faults = [None] * 5 + [signal.SIGKILL] + [signal.SIGSTOP] * (2 * (not self.stalled))
        fault = (kind := can_fail and self.rng.choice(faults)) and (kind, self.rng.randint(1, 8))
        self.counts[words[0]] += 1
        self.last = words[0]
        self.history.append(f"{self.user} {' '.join(words)} {env} {fault}")
        pid = start(partial(command, *words), self.user, env, fault, LOG)
        if (status := wait(pid)) is None:
            self.counts["stalled"] += 1
            self.stalled = pid, pin, becomes, self.pins.get(pin)
        self.note(status, pin, becomes)
        return status

    def note(self, status, pin, becomes):
        self.history[-1] += f" -> {status}"
        self.counts["killed"] += status == -signal.SIGKILL
        if status not in (None, 0, 1, 2, -signal.SIGKILL):
            raise Broken("a command crashed")
        if pin and status not in (1, 2):
            self.pins[pin] = becomes if status == 0 else [*self.pins[pin], *becomes]

    def resume(self):
        (pid, pin, becomes, before), self.stalled = self.stalled, None
        if pin:
            self.pins[pin] = before
        self.history.append("resume")
        self.last = "a stall"
        self.note(resume(pid), pin, becomes)

    def promise(self, pin, content, is_signed):
        """Return a new promise. Whoever the pin has served with that program, it still must."""
        same = [x.users if x and x.program == content else frozenset() for x in self.pins[pin]]
        return Promise(content, frozenset.intersection(*same) | {self.user}, is_signed)

    def warm(self, pin, content):
        words = ["warm", f"{content}.jsonl", f"--arch={self.rng.choice([90, 90, 80])}"]
        # A warm for another GPU can't have the graphs, so it must leave the pin as it is.
        becomes = [self.promise(pin, content, False)] if "90" in words[2] else self.pins[pin]
        self.do([*words, f"--pin={pin}"], pin, becomes)

    def import_(self, pin, content):
        if self.rng.random() < 0.15:
            return self.do(["import", f"{content}.kcache"])
        becomes = [self.promise(pin, content, content in SIGNED)]
        return self.do(["import", f"{content}.kcache", f"--pin={pin}"], pin, becomes)

    def pull(self, pin, _):
        if pin not in self.pushed:
            return self.push(pin, _)
        becomes = [self.promise(pin, each, each in SIGNED) for each in self.pushed[pin]]
        return self.do(["pull", pin], pin, becomes, {"KCACHE_REMOTE": f"file://{REMOTE}"})

    def push(self, name, content):
        """Push from CI, sometimes another program under a name that is taken."""
        content = self.rng.choice([content, self.rng.choice([*PROGRAMS])])
        env = {"KCACHE_DIR": f"{HERE}/ci-{content}", "KCACHE_REMOTE": f"file://{REMOTE}"}
        warm = partial(command, "warm", f"{content}.jsonl", "--arch=90", f"--pin={name}")
        if not os.path.exists(f"ci-{content}/v1/pins/{name}.pin"):
            assert wait(start(warm, env=env | {"KCACHE_REMOTE": ""}, log=LOG)) == 0
        words = ["push", f"--pin={name}", *["--sign=ci.pem"] * (content in SIGNED)]
        self.counts["push"] += 1
        self.history.append(f"CI of {content}: {' '.join(words)}")
        fault = self.rng.choice([None, None, None, (signal.SIGKILL, 1)])
        status = wait(start(partial(command, *words), None, env, fault, LOG))
        if status == 0 and self.pushed.setdefault(name, [content]) != [content]:
            self.pushed[name] = [content]
            raise Broken("a push replaced another release")

    def pass_on(self, pin, _):
        """A signed release leaves the store with its signature, whatever came after it."""
        promises = self.pins[pin]
        if not all(x and x.is_signed and x.program == pin for x in promises):
            return self.prune(pin, _)
        self.user = self.rng.choice(sorted(frozenset.intersection(*(x.users for x in promises))))
        shutil.rmtree(far := STORE / "far", ignore_errors=True)
        trusting = {"KCACHE_TRUSTED_KEYS": "ci.pub"}
        if self.do(["export", f"{far}.kcache", f"--pin={pin}"], env=trusting, can_fail=False) or (
            self.do(["import", f"{far}.kcache", f"--cache-dir={far}"], env=trusting, can_fail=False)
        ):
            raise Broken("a release lost its signature")
        return None

    def prune(self, *_):
        self.do(["prune", *self.rng.choice([[], ["--max-size=0"], ["--older-than=0s"]])])

    def unpin(self, pin, _):
        self.do(["prune", f"--unpin={pin}", *self.rng.choice([[], ["--max-size=0"]])], pin, [None])

    def run(self, _, content):
        self.counts["run"] += 1
        self.history.append(f"{self.user} runs {content}")
        env = {"KCACHE_DIR": str(STORE)}
        assert wait(start(partial(program, content), self.user, env, log=LOG)) == 0, LOG.read_text()

    def check(self):
        """Raise Broken unless each pin serves its program, frozen."""
        paths = (x for each in ("entries/*/*", "releases-v1") for x in STORE.glob(f"*/{each}/*"))
        files = {(path, path.stat().st_ino, path.stat().st_ctime_ns) for path in paths}
        if files != self.files:  # or each run would end as it did before
            self.files, self.statuses = files, {}
        for pin, promises in self.pins.items():
            if not (STORE / f"v1/pins/{pin}.pin").exists():
                if None not in promises:
                    raise Broken("a pin is gone")
            elif any(promises) and all(faults := [self.fault(x) for x in set(promises) - {None}]):
                self.history.append(f"but the pin {pin} had to keep one of {promises}")
                self.pins[pin] = [None]
                raise Broken(f"{faults[0]} after {self.last}")

    def fault(self, promise):
        def fails(user, **env):
            if (run := (PROGRAMS[promise.program], user, *env)) not in self.statuses:
                self.counts["frozen runs"] += 1
                work = partial(program, promise.program)
                self.statuses[run] = wait(start(work, user, env | {"KCACHE_FROZEN": "1"}, log=LOG))
            return self.statuses[run]

        if unserved := [user for user in promise.users if fails(user, KCACHE_DIR=str(STORE))]:
            return "a pin lost " + ("a user" if len(unserved) < len(promise.users) else "an entry")
        layered = {"KCACHE_LAYERS": str(STORE), "KCACHE_TRUSTED_KEYS": "ci.pub"}
        if promise.is_signed and fails(ALICE, KCACHE_DIR="/dev/null/store", **layered):
            return "a pin is no longer trusted"
        return ""


def main(seed, steps):
    os.environ |= {"KCACHE_PCH": "0", "KCACHE_LOOK_AHEAD": "0"}
    build_releases()
    counts, faults = Counter(), {}
    while counts["steps"] < steps:
        LOG.write_text("")
        game = Game(random.Random(f"{seed} {counts['steps']}"), counts)
        for _ in range(min(STEPS_PER_GAME, steps - counts["steps"])):
            counts["steps"] += 1
            try:
                game.step()
                game.check()
            except Broken as fault:
                faults.setdefault(str(fault), "\n".join([*game.history, LOG.read_text()[-1500:]]))
        if game.stalled:
            resume(game.stalled[0])
    print(json.dumps({"counts": counts, "faults": faults}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
