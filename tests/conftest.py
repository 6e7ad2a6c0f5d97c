import atexit
import contextlib
import gc
import os
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

# Before anything imports Ray or an S3 client. Left alone they bind to the outside address and ask
# cloud metadata services who they are. Ray does not ask when it finds this file in HOME.
_home = Path(tempfile.mkdtemp(prefix="home-"))
atexit.register(shutil.rmtree, _home, ignore_errors=True)
(_home / "ray_bootstrap_config.yaml").write_text("{}")
for _name in list(os.environ):
    if _name.lower().endswith("_proxy") or _name.startswith(
        ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_", "SLURM_", "BOARD_LOADER_", "RAY_ADDRESS")
    ):
        del os.environ[_name]
os.environ.pop("XDG_STATE_HOME", None)  # So the journals of buckets go into that scratch HOME.
# Compiled kernels would otherwise go into that scratch HOME, and be lost after every run.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parent.parent / ".numba_cache"))
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each new process compiles our sources again.
os.environ.update(
    HOME=str(_home),
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
    RAY_worker_niceness="0",  # By default, Ray's workers would starve beside the other tests.
    AWS_EC2_METADATA_DISABLED="true",
    NO_GCE_CHECK="true",
    GLOO_SOCKET_IFNAME="lo",
    OMP_NUM_THREADS="1",  # Test files run side by side, and threads that spin would starve them.
)
gc.disable()  # until the tests are collected: imports make many objects, and little garbage

import pytest  # noqa: E402
import torch  # noqa: E402
from hypothesis import HealthCheck, settings  # noqa: E402

import loader  # noqa: E402
from loader.synthetic import write_corpus  # noqa: E402
from tests import reference, servers, warm  # noqa: E402
from tests.helpers import ROWS, small_shards  # noqa: E402

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Then its kernels run on the CPU, slowly.
    with contextlib.suppress(ImportError):
        from triton.runtime.interpreter import InterpreterOptions, interpreter_builder

        # It spends a third of its time finding overflows, which it reports only when debugging.
        interpreter_builder.options = InterpreterOptions(sanitize_overflow=False)

# No test cuts the power, and waiting for the disk would be most of the time of those that commit.
os.fsync = lambda descriptor: None

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# One for each worker. They need different kernels, so with an empty cache the workers do not both
# compile the same ones, and the processes that later tests start find the common ones compiled.
FIRST_FILES = {"test_feed.py", "test_chess_pgn.py"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "s3" in item.fixturenames:
            item.add_marker("cluster")
        if {"real_data", "stalled"} & set(item.fixturenames):  # `stalled` starts fresh processes.
            item.add_marker("slow")
    # Workers take whole files in this order. With the long ones first, both end at about one time.
    long_tests = Counter(item.path for item in items if is_long(item))
    items.sort(key=lambda item: (item.path.name not in FIRST_FILES, -long_tests[item.path]))


def pytest_sessionstart(session):
    if session.config.pluginmanager.has_plugin("dsession"):  # It collects nothing, its workers do.
        pytest_collection_finish()


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)  # Numba's compiler and Hypothesis set off the usual 700 all the time.
    gc.enable()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Keep the garbage collector off what earlier files imported and compiled.

    Each full collection would walk through all of that, and in a fork would copy it too.
    """
    gc.collect()
    gc.freeze()


def is_long(item):
    return bool(item.get_closest_marker("cluster") or item.get_closest_marker("slow"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if "forkserver" in item.name:  # A DataLoader then shares the server that `warm` forks from.
        warm._start_server()


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A synthetic divided folder of ROWS rows."""
    folder = tmp_path_factory.mktemp("corpus") / "divided"
    write_corpus(folder, ROWS)
    return folder


@pytest.fixture(scope="session")
def games(corpus):
    """The corpus as the plain reference reads it: (moves, label) for each row."""
    return [
        row for file in sorted(corpus.rglob("*.board2action.txt")) for row in reference.tree(file)
    ]


@pytest.fixture(scope="session")
def dataset(corpus, tmp_path_factory):
    """The corpus in several shards of many small blocks."""
    folder = tmp_path_factory.mktemp("dataset") / "shards"
    with small_shards():
        loader.convert(corpus, folder, workers=0)
    return folder


@pytest.fixture
def large_tiles(monkeypatch):
    """For many samples in Triton's interpreter, whose time goes by the number of programs."""
    if not torch.cuda.is_available():
        monkeypatch.setattr("loader.batching.backends.triton_backend._SAMPLES_A_PROGRAM", 256)


@pytest.fixture
def copy(dataset, tmp_path):
    return Path(shutil.copytree(dataset, tmp_path / "copy"))


@pytest.fixture(scope="session")
def tree_file(corpus):
    """A data file with rows on at least three levels."""
    files = sorted(corpus.rglob("*.board2action.txt"), key=lambda file: file.stat().st_size)
    return next(f for f in files if len({len(moves) for moves, _ in reference.tree(f)}) >= 3)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("LOADER_TEST_DATA"):
        pytest.skip("LOADER_TEST_DATA is not set")
    return Path(os.environ["LOADER_TEST_DATA"])


@pytest.fixture(scope="session")
def s3():
    with servers.s3_server() as server:
        yield server


@pytest.fixture(scope="session")
def played(tmp_path_factory):
    """For each game, synthetic random play: its file, its dataset, and the oracle's samples."""
    pytest.importorskip("pyspiel")
    from tests import oracles

    folder, made = tmp_path_factory.mktemp("played"), {}
    othello, pawns = (
        [oracles.spiel_game(n, seed=s) for s in range(60)] for n in ("othello", "breakthrough")
    )
    go = "".join(oracles.random_go(9, seed) for seed in range(30))
    fives = [random.Random(seed).sample(range(400), 1 + 9 * seed) for seed in range(35)]
    sources = {
        "othello": ("".join("".join(m) + "\n" for m, _, _ in othello), [s for _, s, _ in othello]),
        "breakthrough": (
            "".join(oracles.as_pgn(m, "0-1" if won > 0 else "1-0") for m, _, won in pawns),
            [s for _, s, _ in pawns],
        ),
        "go": (go, list(oracles.go_games(go.encode()))),
        "gomoku": (
            "".join("_".join(reference.name(m, 20) for m in moves) + "\n" for moves in fives),
            [oracles.gomoku_game(moves, 20) for moves in fives],
        ),
    }
    for name, (text, samples) in sources.items():
        file, size = folder / f"{name}.txt", 20 if name == "gomoku" else None
        file.write_text(text)
        with small_shards(block=300):
            loader.convert(file, folder / name, workers=0, holdout=0.25, max_bad=0, size=size)
        made[name] = SimpleNamespace(file=file, dataset=folder / name, games=samples, size=size)
    return made


@pytest.fixture(scope="session")
def chess_games(tmp_path_factory):
    """A dataset of synthetic random play, by our own rules."""
    folder, chance = tmp_path_factory.mktemp("chess"), random.Random(0)
    with loader.Writer(folder, "chess") as writer:
        for _ in range(10):
            moves = []
            while len(moves) < 60 and (legal := loader.legal_moves([moves], "chess")[0]).any():
                moves.append(chance.choice(legal.nonzero().flatten().tolist()))
            writer.add_game(moves)
    return folder
