"""Finding all the damage in a checkpoint."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import partial

from booster.checkpoint_io.core.geometry import Box, range_boxes
from booster.checkpoint_io.errors import CheckpointDamagedError, CheckpointMissingError
from booster.checkpoint_io.formats.checksummed_json import parsing, read_object, verify_document
from booster.checkpoint_io.formats.filenames import RNG, checkpoint_root
from booster.checkpoint_io.formats.index import FileInfo, listed_files
from booster.checkpoint_io.formats.manifest import Manifest, current_version
from booster.checkpoint_io.formats.safetensors_reader import SafetensorsFile
from booster.checkpoint_io.formats.stored import StoredTensor, read_box
from booster.checkpoint_io.formats.torch_file import TorchFile
from booster.checkpoint_io.load.races import ChangeWatch
from booster.checkpoint_io.storage import fs
from booster.checkpoint_io.storage.io_workers import IOWorker, Job, run_jobs, threads_for
from booster.checkpoint_io.storage.remote import Location
from booster.checkpoint_io.tools.read import open_any

Progress = Callable[[int, int], None]
"""Called with the number of bytes newly done, and the number newly found to be due."""

_SLICE = 1 << 22


def slices_of(tensor: StoredTensor, elements: int = _SLICE) -> Iterator[Box]:
    whole = Box.whole(tensor.shape)
    for start in range(0, whole.numel, elements):
        yield from range_boxes(whole, start, min(whole.numel, start + elements))


class Verification:
    def __init__(self, path: Location, progress: Progress) -> None:
        self._progress, self._damage = progress, set[str]()
        self.has_checksums = True
        path = checkpoint_root(path)
        watch = ChangeWatch(path)
        with self._recording_damage():
            if Manifest.exists(path):
                manifest = Manifest.read(path)
                for document in manifest.documents:
                    with self._recording_damage():
                        manifest.read_document(document)
                self._check_files(manifest.shards)
            else:
                self._check_other(path)
        if self._damage and (explanation := watch.explanation()):
            raise CheckpointMissingError(explanation)

    @property
    def damage(self) -> list[str]:
        return sorted(self._damage)

    @contextmanager
    def _recording_damage(self) -> Iterator[None]:
        try:
            yield
        except CheckpointDamagedError as error:
            self._damage.add(f"{error.file} is damaged ({error.reason})" if error.reason else str(error))

    def _check_files(self, files: dict[Location, FileInfo]) -> None:
        def attempt(job: Job, nbytes: int, worker: IOWorker) -> None:
            with self._recording_damage():
                job(worker)
            self._progress(nbytes, 0)

        self._progress(0, sum(info.size for info in files.values()))
        for path, info in files.items():
            with self._recording_damage():
                if path.suffix != ".safetensors":
                    _ = TorchFile(path, info).identity
                    continue
                jobs = SafetensorsFile(path, info).checks()
                run_jobs(
                    [[partial(attempt, job, info.size // len(jobs)) for job in jobs]],
                    (),
                    lambda: None,
                    threads_for(path),
                )

    def _check_other(self, path: Location) -> None:
        """Verify separate saves of Booster's by their checksums, and other formats by reading all their tensors."""
        if (path / RNG).exists():
            Manifest.read(path)
        members = [path / name for name in fs.listdir(path)]
        members += [each / name for each in members if each.is_dir() for name in fs.listdir(each)]
        indexes = [each for each in members if fnmatchcase(each.name, "*.index*.json")]
        checked = set()
        for index in map(current_version, [path] if path.suffix == ".json" else indexes):
            with self._recording_damage(), parsing(index):
                if (body := verify_document(document := read_object(index), index)) is not None:
                    files = listed_files(document, index)
                    self._check_files({file: FileInfo.parse(body["files"][name]) for name, file in files.items()})
                    checked.add(index)
        if self._damage:
            return
        contents = open_any(path)
        sets = [item.tensors for item in contents.items.values() if item.tensors and item.tensors.path not in checked]
        self.has_checksums = contents.format == "Booster"
        tensors = list(dict.fromkeys(tensor for stored in sets for tensor in stored.tensors.values()))
        self._progress(0, sum(tensor.nbytes for tensor in tensors))
        for tensor in tensors:
            for box in slices_of(tensor):
                with self._recording_damage():
                    read_box(tensor, box)
            self._progress(tensor.nbytes, 0)
