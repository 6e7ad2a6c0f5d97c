"""Publishing a build: what in a dataset's folder may be replaced or deleted, and when."""

import contextlib
import re
from collections.abc import Iterator

from loader.dataset import claim
from loader.dataset.manifest import FORMAT, MANIFEST, REJECTS, Build, Manifest, read_manifest
from loader.errors import DataError, MissingError, StorageError, UsageError
from loader.storage import WritablePath
from loader.storage.base import PARTIAL

_OUR_MANIFEST = re.compile(rf'"format"\s*:\s*"{FORMAT}"'.encode())
_BUILD_FILE = re.compile(rf"[0-9a-f]{{16}}/((train|val)-\d{{6}}\.tar|{re.escape(REJECTS)})")


class Destination:
    def __init__(self, folder: WritablePath, overwrite: bool) -> None:
        self.folder, self._overwrite = folder, overwrite
        self.claim = claim.Claim(folder)
        self._found: bytes | None = None  # the manifest that `prepare` allowed to be replaced

    def check_ours(self) -> None:
        """Refuse a place that holds other files and no dataset."""
        with contextlib.suppress(MissingError):
            if self.folder.size() is not None:
                raise UsageError(
                    f"{self.folder} is a file, and the last argument must be the destination "
                    "folder. Add one."
                )
        with contextlib.suppress(MissingError):
            if _OUR_MANIFEST.search((self.folder / MANIFEST).read_range(0, 100)[0]):
                return
        for name in self._names():
            stray = name.rpartition("/")[2] == ".DS_Store"
            damaged = name == MANIFEST and any(map(_BUILD_FILE.fullmatch, self._names()))
            if not (stray or damaged or _is_ours(name) or name.startswith(claim.PREFIX)):
                raise UsageError(
                    f"{self.folder} holds no dataset, but other files, such as {name}. The last "
                    "argument is the destination: name a new or empty folder."
                )

    @contextlib.contextmanager
    def claimed(self) -> Iterator[None]:
        existed = self.folder.exists()
        try:
            with self.claim:
                try:
                    yield
                except BaseException:
                    # Complete shards stay, for the same command to keep.
                    with contextlib.suppress(StorageError):
                        self._delete_partial_files()
                    raise
        finally:
            if not existed:
                with contextlib.suppress(StorageError):
                    self.folder.prune()

    def prepare(self, build: str) -> None:
        """Check that `build` may be published here, and clear what failed conversions left."""
        self.claim.check_not_being_deleted(build)
        self._found = self._manifest_bytes()
        try:
            published = [b.id for b in read_manifest(self.folder).builds]
        except MissingError:
            published = []
        except DataError as error:
            if not self._overwrite:
                raise UsageError(f"{error} To replace the dataset, add --overwrite.") from error
            return  # With no list of what is in use, nothing is deleted until the new one is whole.
        if published not in ([], [build]) and not self._overwrite:
            raise UsageError(
                f"{self.folder} holds a different dataset (other input or other flags). "
                "Add --overwrite to replace it, or choose another destination."
            )
        self._delete(
            [n for n in self._own_names() if n.partition("/")[0] not in (*published, build)]
        )

    def publish(self, manifest: Manifest) -> bool:
        """Write the manifest, then delete what it does not list. False if it was already there."""
        (build,) = manifest.builds
        changed = True
        with contextlib.suppress(MissingError, DataError):
            changed = read_manifest(self.folder) != manifest  # Keys of later releases do not count.
        if changed:
            data = manifest.to_bytes()
            with self.claim.replacing(self.folder / MANIFEST, data):
                self._check_ready(build)
            self._found = data
        else:
            self.claim.confirm()
            self._check_ready(build)
        listed = {*map(build.shard_path, build.shards), f"{build.id}/{REJECTS}"}
        self._delete([name for name in self._own_names() if name not in listed])
        return changed

    def _check_ready(self, build: Build) -> None:
        self._check_unchanged()
        self.claim.check_not_being_deleted(build.id)
        sizes = self._names_and_sizes()
        for shard in build.shards:
            if sizes.get(name := build.shard_path(shard)) != shard.bytes:
                raise StorageError(
                    f"{self.folder / name} was written, but is not there in full. Check that all "
                    "nodes share this storage, then run the same command again."
                )

    def _check_unchanged(self) -> None:
        """A whole other conversion may have come and gone while this one was stalled."""
        if self._manifest_bytes() != self._found:
            self.claim.taken_over()

    def _manifest_bytes(self) -> bytes | None:
        try:
            return (self.folder / MANIFEST).read()
        except MissingError:
            return None

    def _names(self) -> Iterator[str]:
        return (file.path[len(self.folder.path) + 1 :] for file in self.folder.walk())

    def _names_and_sizes(self) -> dict[str, int]:
        return {f.path[len(self.folder.path) + 1 :]: f.size for f in self.folder.walk()}

    def _own_names(self) -> list[str]:
        renewing = self.claim.file.path.rpartition("/")[2]
        return [name for name in self._names() if _is_ours(name) and not name.startswith(renewing)]

    def _delete(self, names: list[str]) -> None:
        self._delete_partial_files()
        if whole := [name for name in names if not name.endswith(PARTIAL)]:
            with self.claim.deleting(whole):
                self._check_unchanged()
                self._remove(whole)

    def _delete_partial_files(self) -> None:
        """Their names are random, so no later conversion can come to need one."""
        if names := [name for name in self._own_names() if name.endswith(PARTIAL)]:
            self.claim.confirm()
            self._remove(names)

    def _remove(self, names: list[str]) -> None:
        for name in names:
            (self.folder / name).delete()
        for folder in {name.partition("/")[0] for name in names if "/" in name}:
            (self.folder / folder).prune()


def _is_ours(name: str) -> bool:
    """Whether only a conversion could have written this. Other files are never deleted."""
    if name.endswith(PARTIAL):
        name = name.removesuffix(PARTIAL).rpartition(".")[0]
        if name == MANIFEST or name.startswith(claim.PREFIX):
            return True
    return bool(_BUILD_FILE.fullmatch(name))
