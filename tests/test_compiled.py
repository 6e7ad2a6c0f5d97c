"""The cache of compiled kernels: shared by copies of the code, and never stale or foreign."""

import contextlib
import importlib
import os
import pkgutil
import resource
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import llvmlite
import numba
import numpy as np
import pytest
from numba.core.dispatcher import Dispatcher

import loader
from loader.compiled import cache, fingerprint
from tests.helpers import python

MAIN = """
import numpy as np
import other
from loader.compiled import kernel
from other import OFFSET, doubled

@kernel
def total(x, extra=0):
    return doubled(x) + other.looked_up(x - 2) + other.FAR + OFFSET + extra + np.int64(0)
"""
OTHER = """
import enum
import numpy as np
from numba.extending import intrinsic
from loader.compiled import inlined, kernel

FAR, OFFSET, TABLE = 100, 1000, np.array([5, 10])

class Level(enum.IntEnum):
    LOW = 0

@intrinsic
def added(_typing, x):
    return x(x), lambda context, builder, signature, given: builder.add(given[0], given[0])

@inlined
def doubled(x):
    return added(x) * 1

@kernel
def looked_up(i):
    return TABLE[i] + Level.LOW.value
"""
TOTAL = 1116  # of 3


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty cache, with an empty home and temporary folder to fall back on."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    return tmp_path / f"cache/board-loader-kernels-{os.geteuid()}"


@pytest.fixture
def install(folder, tmp_path):
    """Imports a new copy of the two modules above, as if in a new process."""

    @contextlib.contextmanager
    def imported(main=MAIN, other=OTHER):
        copy = Path(tempfile.mkdtemp(dir=tmp_path))
        (copy / "main.py").write_text(main)
        (copy / "other.py").write_text(other)
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(copy)
            patch.setattr(fingerprint, "_first_seen", {})
            try:
                yield importlib.import_module("main")
            finally:
                del sys.modules["main"], sys.modules["other"]

    return imported


@pytest.fixture
def run(install):
    """The result of `total(3)` in a new copy, and whether it came from the cache."""

    def result(main=MAIN, other=OTHER):
        with install(main, other) as module:
            return module.total(3), bool(module.total.stats.cache_hits)

    return result


def test_a_copy_elsewhere_is_not_compiled_again(run):
    assert run() == (TOTAL, False)
    assert run() == (TOTAL, True)
    assert run("# A comment moves every line.\n" + MAIN, OTHER + "UNUSED = 1") == (TOTAL, True)


@pytest.mark.slow
def test_a_cached_kernel_raises_what_a_fresh_one_does(folder, tmp_path):
    (tmp_path / "fill.py").write_text("""
import numpy as np
from loader.compiled import kernel

@kernel
def fill(target, source):
    target[:] = source

try:
    fill(np.zeros(3), np.zeros(4))
except ValueError:
    print(bool(fill.stats.cache_hits))
""")
    code = f"import sys; sys.path.append({str(tmp_path)!r}); import fill"
    assert [python(code), python(code)] == ["False\n", "True\n"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("+ OFFSET", "- OFFSET", -2000),
        ("extra=0", "extra=7", 7),
        ("np.int64(0)", "np.int64(2)", 2),
        ("100, 1000", "200, 1000", 100),
        ("100, 1000", "100, 3000", 2000),
        ("[5, 10]", "[5, 11]", 1),
        ("LOW = 0", "LOW = 4", 4),
        ("TABLE[i]", "TABLE[i - 1]", -5),
        ("added(x) * 1", "added(x) * 2", 6),
        ("builder.add", "builder.mul", 3),
    ],
)
def test_a_change_to_anything_that_a_kernel_uses_is_seen(run, old, new, change):
    run()
    assert run(MAIN.replace(old, new), OTHER.replace(old, new)) == (TOTAL + change, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (numba, "__version__", "9.9"),
        (llvmlite, "__version__", "9.9"),
        (np, "__version__", "2.99.0"),
        (sys, "version", "3.99.0"),
        (numba.config, "BOUNDSCHECK", 1),
        (numba.core.codegen.CPUCodegen, "magic_tuple", lambda _: ("another", "processor", "")),
    ],
)
def test_another_compiler_or_processor_has_files_of_its_own(run, owner, name, value):
    run()
    with mock.patch.object(owner, name, value):
        assert run() == (TOTAL, False)
    assert run() == (TOTAL, True)


def test_the_fields_of_a_named_tuple_count(install):
    main = """
import collections, other
from loader.compiled import kernel
Pair = collections.namedtuple("Pair", "{}")
@kernel
def first(pair):
    return pair.a
"""
    for fields in ("a b", "b a"):
        with install(main.format(fields)) as module:
            assert module.first(module.Pair(a=1, b=2)) == 1
            assert not module.first.stats.cache_hits


def test_a_constant_that_changes_at_run_time_spoils_no_later_run(install, run):
    with install() as module:
        module.other.looked_up(1)
        module.other.TABLE = np.array([5, 11])
        assert module.total(3) == TOTAL  # `looked_up` keeps the table that it was compiled with.
    assert run(other=OTHER.replace("[5, 10]", "[5, 11]")) == (TOTAL + 1, False)


def test_a_patched_constant_is_not_served_to_the_same_source(install, run):
    with install() as module:
        module.other.FAR += 1
        assert module.total(3) == TOTAL + 1
    assert run() == (TOTAL, False)


def test_what_cannot_be_described_is_not_cached(run, folder):
    main = """
import other
from loader.compiled import kernel
def make(offset):
    return kernel(lambda x: x + offset)
total = make({})
"""
    assert [run(main.format(offset)) for offset in (1, 2)] == [(4, False), (5, False)]
    assert not any(folder.iterdir())


def test_every_kernel_of_ours_can_be_cached():
    kernels = {}
    for found in pkgutil.walk_packages(loader.__path__, "loader."):
        if "triton" not in found.name:
            for name, value in vars(importlib.import_module(found.name)).items():
                if isinstance(value, Dispatcher):
                    kernels[f"{found.name}.{name}"] = value
    assert len(kernels) > 50
    for name, each in kernels.items():
        assert fingerprint.fingerprint(each, (), ()), name


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "writable by others"])
def test_a_bad_file_is_replaced(run, folder, damage):
    run()
    (file,), (another,) = folder.glob("total-*"), folder.glob("looked_up-*")
    content = file.read_bytes()
    if damage == "cut":
        file.write_bytes(content[:-100])
    elif damage == "flipped":
        file.write_bytes(content[:1000] + bytes([content[1000] ^ 1]) + content[1001:])
    elif damage == "swapped":
        file.write_bytes(another.read_bytes())
    else:
        file.chmod(0o666)
    assert [run(), run()] == [(TOTAL, False), (TOTAL, True)]


@pytest.mark.parametrize("fault", ["writable by others", "a link", "a file"])
def test_a_folder_that_is_not_private_gives_way_to_the_home(run, folder, tmp_path, fault):
    run()
    if fault == "writable by others":
        folder.chmod(0o777)
    elif fault == "a link":
        folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    else:
        folder.rename(tmp_path / "elsewhere")
        folder.touch()
    assert [run(), run()] == [(TOTAL, False), (TOTAL, True)]
    assert len(list((tmp_path / "home").rglob("total-*"))) == 1


def test_another_users_folder_is_neither_read_nor_written(run, folder, tmp_path, monkeypatch):
    run()
    me = os.geteuid() + 1
    prepared = folder.rename(folder.with_name(f"board-loader-kernels-{me}"))
    monkeypatch.setattr(os, "geteuid", lambda: me)  # No folder that can be made here is now mine.
    before = {file: file.stat().st_mtime_ns for file in prepared.iterdir()}
    assert run() == (TOTAL, False)
    assert {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*kernels-*/*")} == before


def test_with_no_home_and_then_no_disk_at_all(run, tmp_path):
    (tmp_path / "cache").touch()
    (tmp_path / "home").touch()
    assert [run(), run()] == [(TOTAL, False), (TOTAL, True)]
    (tmp_path / "temp").rename(tmp_path / "gone")
    (tmp_path / "temp").touch()
    assert [run(), run()] == [(TOTAL, False)] * 2


def test_a_read_only_cache_is_still_read(run, monkeypatch):
    """Root ignores permissions, so the calls that write are made to fail."""
    run()
    refuse = mock.Mock(side_effect=OSError("Read-only file system"))
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(tempfile, "mkstemp", refuse)
    assert run() == (TOTAL, True)
    assert run(MAIN.replace("extra=0", "extra=1")) == (TOTAL + 1, False)


def test_the_files_that_were_used_longest_ago_make_room(run, folder, monkeypatch):
    run()
    (used,) = folder.glob("total-*")
    (unused := folder / "unused").write_bytes(bytes(1 << 20))
    os.utime(used, (1, 1))
    os.utime(unused, (2, 2))
    monkeypatch.setattr(cache, "MAX_BYTES", 1 << 20)
    run()
    run(MAIN.replace("extra=0", "extra=1"))
    assert (used.exists(), unused.exists()) == (True, False)


PROGRAM = """
import os, sys, time, numpy as np
from loader.compiled import kernel

@kernel
def first(values):
    return values[0]

def replace_when_both_have_written(source, target, replace=os.replace):
    open(f"{meeting}/{os.getpid()}", "w").close()
    while len(os.listdir(meeting)) < 2:
        time.sleep(0.01)
    replace(source, target)

if meeting := os.environ.get("MEETING"):
    os.replace = replace_when_both_have_written
print(*(first(np.ones(3, dtype)) for dtype in sys.argv[1:]), first.stats.cache_hits.total())
"""


@pytest.mark.slow
def test_processes_that_race_share_their_work(folder, tmp_path):
    """Each has its own hash seed and addresses, which must not reach a file's name."""
    (tmp_path / "meeting").mkdir()
    environment = os.environ | {"MEETING": str(tmp_path / "meeting")}
    with ThreadPoolExecutor(2) as pool:
        racers = [pool.submit(python, PROGRAM, own, "u1", env=environment) for own in ("i8", "f8")]
    assert [racer.result().split()[0] for racer in racers] == ["1", "1.0"]
    assert python(PROGRAM, "i8", "f8", "u1") == "1 1.0 1 3\n"


@pytest.mark.slow
def test_a_full_disk(folder):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    assert python(PROGRAM, "i8", preexec_fn=limit) == "1 0\n"
    assert not any(folder.iterdir())
