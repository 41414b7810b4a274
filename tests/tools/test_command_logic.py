"""The pure logic behind compiler commands, on random inputs."""

import random
import re
import threading
import time

from kcache.service.slots import Memory
from kcache.tools.command import arguments, folders, outputs

WORDS = [
    *"=,'\"@%\\",
    *re.findall(r"\S+", "-I -o -D -x -c -isystem -arch= -MF --x a.c k.cu /p/q -l -O2"),
]


def test_any_words_come_back_from_a_request_as_they_were():
    rng = random.Random(1)
    for _ in range(3000):
        words = [rng.choice(["", " "]).join(rng.choices(WORDS, k=rng.randrange(3))) for _ in "abcd"]
        words, is_nvcc = [*words, "last.c"], rng.random() < 0.5
        options = arguments.parse(words, is_nvcc)
        assert [word for each in options for word in each.words] == words
        assert arguments.of_request(map(str, options), is_nvcc) == options


def test_a_numbered_path_leads_back_and_follows_its_folder():
    rng = random.Random(2)

    def path():
        return "/" + "/".join(rng.choices(["a", "ab", "usr", "..", "a b", "é"], k=rng.randrange(4)))

    for _ in range(2000):
        found = folders.outermost(path() for _ in range(4))
        assert not any(f"{a}/".startswith(f"{b}/") for a in found for b in found if a != b)
        assert not any(each.startswith("/usr") or ".." in each or " " in each for each in found)
        here, there = folders.Folders(found), folders.Folders([f"/moved{x}" for x in found])
        numbered = here.numbered(given := path())
        assert here.actual(numbered) == given
        assert there.actual(numbered) == (f"/moved{given}" if here.holding(given) else given)


def test_only_whole_folders_are_replaced_in_a_message():
    said = b"/a/k.c:1: /ab/k.c /x/a/k.c \x1b[01m\x1b[K/a/k.c '/a'"
    assert (
        outputs.moved(said, ["/a"], ["/b"])
        == b"/b/k.c:1: /ab/k.c /x/a/k.c \x1b[01m\x1b[K/b/k.c '/b'"
    )


def test_large_compiles_run_together_only_while_they_fit():
    memory, running, peaks = Memory(lambda: 10), [], []

    def compile_it(size):
        with memory.take(size, lambda: None):
            running.append(size)
            time.sleep(0.02)
            peaks.append(list(running))
            running.remove(size)

    threads = [threading.Thread(target=compile_it, args=[x]) for x in (4, 4, 4, 4, 30, 6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert len(peaks) == 6 and all(sum(each) <= 10 or each == [30] for each in peaks)
    assert max(map(len, peaks)) > 1
