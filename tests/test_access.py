"""Stores that allow only some things: policies, and 403 for a file that is missing."""

import shutil

import pytest

import loader
from loader.storage import credentials, locate, paths
from tests.helpers import ROOT, convert, served
from tests.runs import games_in_order, is_commit, remove, write_games
from tests.servers import file_server, s3_error, s3_with_policy

SOURCE = ROOT / "tests/fixtures/v1/gomoku.txt"

pytestmark = pytest.mark.filterwarnings("error::loader.LoaderWarning")


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(paths, "CACHE_SECONDS", 0)
    monkeypatch.setattr(credentials, "PAUSES", ())


@pytest.fixture(scope="module")
def three_commits(tmp_path_factory):
    return write_games(tmp_path_factory.mktemp("made") / "run", [1, 2, 3])


@pytest.fixture
def run(three_commits, tmp_path):
    return shutil.copytree(three_commits, tmp_path / "b/run")


class Unlisted:
    """A store that lets nobody list, and so refuses a missing file as it does a forbidden one."""

    def __init__(self, root):
        self.root, self.forbidden = root, lambda name: False

    def __call__(self, path):
        name = path.partition("?")[0].replace("%2F", "/").partition("run/")[2]
        if (self.root / name).is_file() and not self.forbidden(name):
            return None
        return lambda request: s3_error(request, 403, "AccessDenied")


@pytest.fixture(params=["http", "s3", "gs"])
def store(request, run):
    store = Unlisted(run)
    with file_server(run.parent.parent, store) as port:
        store.url = f"http://127.0.0.1:{port}/b/run"
        if request.param != "http":
            options = f"endpoint_override=http://127.0.0.1:{port}&anonymous=true"
            store.url = f"{request.param}://b/run?{options}"
        yield store


@pytest.fixture
def policy(s3):
    with s3_with_policy(s3.client.meta.endpoint_url) as policy:
        yield policy


def test_a_run_opens_and_grows_where_a_missing_file_is_a_403(store, run):
    assert loader.Dataset(store.url, commit=1).indices == range(3)
    feed = loader.Feed(store.url, 4, window=100)
    write_games(run, [4])
    assert (feed.refresh(), served(feed)) == (4, list(range(12)))


@pytest.mark.parametrize(
    ("lost", "cause"),
    [
        (is_commit(2), r"02\.json is missing or may not be read"),
        (is_commit(3), r"03\.json is missing or may not be read"),
        (lambda name: name.endswith(".tar"), r"\.tar is missing or may not be read"),
        (lambda name: name == "manifest.json", r"manifest\.json.*403.*missing"),
    ],
    ids=["a commit", "the newest commit", "shards", "the manifest"],
)
def test_a_loss_is_an_error_there_too(store, run, lost, cause):
    remove(run, lost)
    with pytest.raises(loader.LoaderError, match=cause):
        loader.Dataset(store.url)[:]


def test_access_that_ends_is_not_taken_for_the_end_of_the_log(store):
    feed = loader.Feed(store.url, 4, window=100)
    log = feed._parts.parts[0].snapshot.log
    store.forbidden = lambda name: True
    for use in (feed.refresh, log.pointed_to, lambda: log.commit(3), lambda: log.commit(4)):
        with pytest.raises(loader.StorageError, match=r"403.*(credentials|token)"):
            use()


def test_a_log_that_is_forbidden_does_not_pass_for_an_empty_one(store):
    store.forbidden = lambda name: name.startswith("commits-")
    with pytest.raises(loader.StorageError, match=r"\.newest.*would lack its commits"):
        loader.Dataset(store.url)


def test_a_listing_shows_that_a_file_is_forbidden_and_not_missing(run, s3, policy):
    url = policy.url(f"{s3.bucket(run)}/run")
    policy.may_use = lambda key: not is_commit(3)(key)
    with pytest.raises(loader.StorageError, match=r"03\.json.*403.*credentials"):
        loader.Dataset(url)
    with pytest.raises(loader.StorageError, match=r"03\.json.*403.*credentials"):
        locate(url).at(next(f.path for f in locate(url).walk() if is_commit(3)(f.path))).exists()


def test_writing_to_a_run_and_converting_a_file_without_listing(run, s3, policy, tmp_path):
    shutil.copy(SOURCE, run)
    name = s3.bucket(run)
    policy.may_list = lambda prefix: False
    url = policy.url(f"{name}/run")
    assert games_in_order(write_games(url, [4])) == [1, 2, 3, 4]
    assert convert(policy.url(f"{name}/run/gomoku.txt"), tmp_path / "out").positions
    for use in (lambda: loader.prune(url, 3), lambda: convert(SOURCE, url, overwrite=True)):
        with pytest.raises(loader.StorageError, match="403"):
            use()
    policy.keys = {"another"}
    with pytest.raises(loader.StorageError, match=r"InvalidAccessKeyId.*credentials are right"):
        loader.Dataset(url)


def test_a_policy_for_one_folder(s3, policy, tree_file):
    name = s3.bucket()
    policy.may_use = policy.may_list = lambda key: key.startswith(("team/", "raw/", "run/"))
    locate(policy.url(f"{name}/raw/{tree_file.name}")).write(tree_file.read_bytes())
    made = convert(policy.url(f"{name}/raw"), policy.url(f"{name}/team"))
    assert len(loader.Dataset(policy.url(f"{name}/team"))) == made.positions["train"] > 0
    assert games_in_order(write_games(policy.url(f"{name}/run"), [1])) == [1]
    with pytest.raises(loader.StorageError, match=r"/other.*403.*credentials"):
        convert(SOURCE, policy.url(f"{name}/other"))
