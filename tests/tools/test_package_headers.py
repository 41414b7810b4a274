"""A package's header that changes under a living process is noticed, as the user's are."""

import os
import time

import pytest
from support import KERNEL, A, B, value_in

import kcache


@pytest.mark.long
@pytest.mark.parametrize("backend", ["nvrtc", pytest.param("nvcc", marks=pytest.mark.nvcc)])
def test_an_edit_or_a_new_header_is_noticed_even_with_the_old_size_and_time(
    project, monkeypatch, backend
):
    first, second = (project.root / f"site-packages/{name}/include" for name in "ab")
    project.write({f"{first}/other.h": "", f"{second}/v.h": f"#define V {A}"})
    monkeypatch.syspath_prepend(project.root / "site-packages")
    time.sleep(2.1)  # a newer header is compared by its content
    kernel = kcache.Kernel("#include <v.h>" + KERNEL, include=[first, second], backend=backend)
    with kcache.Cache() as cache:

        def built():
            (outcome,) = cache.build(kernel, arch="sm_90")
            return outcome.status, value_in(outcome.binary)

        assert [built(), built()] == [("built", A), ("cached", A)]
        before = (second / "v.h").stat()
        project.write({f"{second}/v.h": f"#define V {B}"})
        os.utime(second / "v.h", ns=(before.st_atime_ns, before.st_mtime_ns))
        assert (second / "v.h").stat().st_size == before.st_size and built() == ("built", B)
        project.write({f"{first}/v.h": f"#define V {A}"})
        assert built()[1] == A
