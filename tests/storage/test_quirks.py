"""Storage that behaves as its own documentation says, where ext4 and moto are kinder."""

import errno
import fcntl
import os
import stat
import threading
from collections import Counter
from unittest import mock

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.spec import AbstractBufferedFile

from booster import Booster, CheckpointError, read_tensors
from booster.checkpoint_io.storage import lease, posix
from booster.checkpoint_io.storage.resolve import resolve
from booster.cli import main
from tests import faults
from tests.ranks import run
from tests.s3 import KEY, SECRET
from tests.storage.test_s3 import large
from tests.training import rank, start


def test_a_system_without_fallocate_gets_no_emulation_and_converts(tmp_path, monkeypatch):
    """As on macOS, and for the first part, on NFS before 4.2."""
    monkeypatch.setattr(posix, "_LIBC", object())
    monkeypatch.delattr(os, "posix_fallocate")
    monkeypatch.delattr(os, "posix_fadvise")
    Booster("cpu").save_checkpoint(tmp_path / "run", {"model": (model := large())})
    assert main(["convert", str(tmp_path / "run"), str(tmp_path / "copy"), "--to", "booster"]) == 0
    assert read_tensors(tmp_path / "copy")["weight"].equal(model.weight)


def save_where_empty_folders_are_private(folder):
    """As on Mountpoint, where a new folder shows on another host only once it has a file."""
    made, trained, real = set(), start("zero3"), type(folder).is_dir

    def is_hidden(path):
        return rank() == 1 and folder / "a" in path.parents and path not in made

    def hook(name, path, *flags):
        if name == "mkdir":
            made.add(path)
        elif flags[0] & os.O_CREAT and is_hidden(path.parent):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))

    hiding = mock.patch.object(type(folder), "is_dir", lambda path: real(path) and not is_hidden(path))
    with hiding, faults.before(["mkdir", "open"], hook):
        trained.booster.save_checkpoint(folder / "a", trained.state)
    trained.booster.load_checkpoint(folder / "a", trained.state)


def test_each_writer_makes_its_files_folder(tmp_path):
    run(2, save_where_empty_folders_are_private, tmp_path)


def test_on_nfs_locks_are_on_files_and_sizes_come_from_open_files(tmp_path):
    locked, model, real = [], torch.nn.Linear(2, 2), os.stat

    def stale(path, **options):
        found = real(path, **options)
        return os.stat_result((*found[:6], 0, *found[7:])) if stat.S_ISREG(found.st_mode) else found

    noting = mock.patch.object(fcntl, "flock", lambda descriptor, _: locked.append(os.fstat(descriptor).st_mode))
    with noting, mock.patch.object(os, "stat", stale):
        Booster("cpu").save_checkpoint(tmp_path, {"model": model})
        Booster("cpu").load_checkpoint(tmp_path, {"model": model})
    assert locked and all(map(stat.S_ISREG, locked)) and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("first", ["", "[default]\naws_access_key_id=EXPIRED\naws_secret_access_key=x\n"])
def test_credentials_that_arrive_late_or_rotate(tmp_path, bucket, monkeypatch, first):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    booster = Booster("cpu", storage_options={"endpoint_url": bucket.options["endpoint_url"]})
    file.write_text(first)
    with pytest.raises(CheckpointError, match="was refused"):
        booster.save_checkpoint(f"{bucket.url}/run", {})
    file.write_text(f"[default]\naws_access_key_id={KEY}\naws_secret_access_key={SECRET}\n")
    booster.save_checkpoint(f"{bucket.url}/run", {})
    assert "run/checkpoint.json" in bucket.files()


def test_credentials_that_expire_in_mid_save_cost_no_checkpoint(bucket):
    refusals = [(400, "ExpiredToken")]
    bucket.rule = lambda request: refusals.pop() if refusals and request.changes else None
    Booster("cpu").save_checkpoint(f"{bucket.url}/run", {}, storage_options=bucket.options)
    assert not refusals and "run/checkpoint.json" in bucket.files()


def test_a_listing_whose_first_page_is_empty(bucket):
    bucket.put("run/a", b"")
    bucket.rule = lambda request: "empty page" if "continuation-token" not in request.query else None
    folder = resolve(f"{bucket.url}/run", bucket.options)
    assert folder.is_dir() and list(folder.backend.list_folder(folder)) == ["a"]


@pytest.mark.parametrize("algorithm", [None, "SHA256"])
def test_checksums_are_sent_only_on_request_and_then_complete_the_parts(bucket, algorithm):
    extra = {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}} if algorithm else {}
    options = {**bucket.options, **extra, "requester_pays": True}
    Booster("cpu").save_model(large(), f"{bucket.url}/model", shard=True, storage_options=options)
    parts = [request for request in bucket.log if "partNumber" in request.query]
    (completion,) = (request for request in bucket.log if request.method == "POST" and "uploadId" in request.query)
    assert {any("checksum" in name for name in part.headers) for part in parts} == {bool(algorithm)}
    assert completion.body.count(b"<ChecksumSHA256>") == (len(parts) if algorithm else 0)
    assert all(request.headers["x-amz-request-payer"] == "requester" for request in bucket.log)


@pytest.mark.parametrize("dead_holder", [False, True])
def test_of_two_jobs_that_start_together_one_gets_the_lease(bucket, monkeypatch, dead_holder):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    if dead_holder:
        bucket.put("lock", b'{"token": "old"}')
    first, second = (lease.Lease(resolve(f"{bucket.url}/lock", bucket.options)) for _ in range(2))
    outcomes, write = [], second._write
    # The second has found the lease free. Before it writes, the first takes the lease.
    monkeypatch.setattr(second, "_write", lambda before: (outcomes.append(first.acquire(lambda: None)), write(before)))
    outcomes.append(second.acquire(lambda: None))
    assert outcomes == [True, False] and first.is_held()
    first.release()


class PendingCopies(MemoryFileSystem):
    """Azure may answer a copy while it is pending. The target is empty until then, and stays so if the source goes."""

    protocol = "pending"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("pending://"))

    def cp_file(self, source, target, **_):
        self.pipe_file(target, b"")
        threading.Timer(0.3, lambda: self.exists(source) and self.pipe_file(target, self.cat_file(source))).start()


def test_nothing_is_deleted_before_its_copy_exists():
    fsspec.register_implementation("pending", PendingCopies, clobber=True)
    Booster("cpu").save_checkpoint("pending://a/run", {"model": (model := large())})
    Booster("cpu").save_model(model, "pending://a/model.safetensors")
    assert all(
        read_tensors(f"pending://a/{name}")["weight"].equal(model.weight) for name in ("run", "model.safetensors")
    )


COUNTS = Counter()


class LikeTheHub(PendingCopies):
    """Its files read ahead, and looking one up is a call of the API unless that is cached."""

    def info(self, path, **options):
        if path not in self.dircache:
            COUNTS["calls"] += 1
            self.dircache[path] = super().info(path, **options)
        return self.dircache[path]

    def _open(self, path, mode="rb", **options):
        if mode != "rb":
            return super()._open(path, mode, **options)
        file = AbstractBufferedFile(self, path, **options)
        data = self.store[path].getvalue()
        fetch = lambda start, stop: COUNTS.update(bytes=len(data[start:stop])) or data[start:stop]  # noqa: E731
        file.cache.fetcher = fetch
        return file


def test_a_file_system_that_reads_ahead_gives_each_byte_once():
    fsspec.register_implementation("pending", LikeTheHub, clobber=True)
    calls = []
    for rows in (2200, 8800):
        Booster("cpu").save_model(model := large(rows=rows), "memory://weights", shard=True)
        COUNTS.clear()
        read_tensors("pending://weights")
        assert COUNTS["bytes"] < 1.02 * model.weight.nbytes
        calls.append(COUNTS["calls"])
    assert calls[0] == calls[1]
