"""URLs as people write them, and file systems of fsspec's other than S3."""

import os
import re
import threading
from functools import partial, partialmethod
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

from booster import Booster, CheckpointError, CheckpointManager
from booster.checkpoint_io.storage.resolve import resolve
from tests import faults
from tests.checkpoint_io.test_crashes import assert_old_then_new, step_held_by
from tests.ranks import run
from tests.storage.test_s3 import large
from tests.training import assert_same, rank, start, values_of


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://bucket/a//b/./c/", "s3://bucket/a/b/c"),
        ("S3://bucket/a/../run@1?x", "s3://bucket/run@1?x"),
        (Path("s3://bucket/a"), "s3://bucket/a"),
        ("sftp://me:p/a:s@s@host:22/a", "sftp://host:22/a"),
        ("sftp://host:22/a@b", "sftp://host:22/a@b"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("https://token@host/a?signature=secret", "https://host/a"),
        ("zip://a::ftp://me:password@host/b.zip", "zip://a::ftp://host/b.zip"),
        ("file:///data/a", "/data/a"),
        ("/data/12:00://a", "/data/12:00:/a"),
    ],
)
def test_what_is_shown_of_a_url(given, shown):
    assert str(resolve(given)) == shown


def test_options_that_cannot_work(tmp_path):
    booster, model = Booster("cpu"), torch.nn.Linear(2, 2)
    with pytest.warns(UserWarning, match="storage_options has no effect"):
        booster.save_model(model, tmp_path / "m", storage_options={"anon": True})
    with pytest.raises(CheckpointError, match="must be a dict, not a str"):
        booster.load_model(model, "memory://m", storage_options="secret")
    with pytest.raises(CheckpointError, match="simplecache:: would go on serving"):
        booster.load_model(model, "simplecache::memory://m")


def test_memory(tmp_path):
    trained, url = start("single"), f"memory://{tmp_path.name}/run"
    with CheckpointManager(trained.booster, url, trained.state, keep_last=1) as manager:
        for step in (1, 2, 2):
            trained.train(step - trained.step)
            manager.save(step, {"step": step})
    assert manager.steps() == [2] and step_held_by(manager.path(2)) == 2
    assert len(fsspec.filesystem("memory").find(url)) == 9


class Remote(LocalFileSystem):
    """Reached only through fsspec, and without copying on the server."""

    protocol, local_file = "remote", False

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("remote://")

    def cp_file(self, *args, **kwargs):
        raise NotImplementedError


fsspec.register_implementation("remote", Remote)


def sharded_round_trip(url):
    booster = Booster("cpu", plugin="zero3")
    saved, loaded = (booster.boost(torch.nn.Sequential(large(seed), large(seed, 9)))[0] for seed in (1, 2))
    for name, options in {"sharded": {"shard": True}, "m.safetensors": {}, "m.pt": {}}.items():
        booster.save_model(saved, f"{url}/{name}", **options)
        booster.load_model(loaded, f"{url}/{name}")
        assert_same(values_of(loaded), values_of(saved))


def test_shards_stream_in_order_to_any_file_system(tmp_path):
    run(2, sharded_round_trip, f"remote://{tmp_path}")


def on_a_mount(folder):
    with faults.mounted_bucket():
        sharded_round_trip(folder)
        before, booster = faults.files_in(folder), Booster("cpu", plugin="zero3")
        full = faults.failing("pwrite", when=lambda _, data, offset: rank() == 0 and offset > 5 << 20)
        with full, pytest.raises(CheckpointError, match="No space left"):
            booster.save_model(booster.boost(large(3))[0], folder / "m.safetensors")
    return before


def test_a_mounted_bucket_also_when_a_write_fails_halfway(tmp_path):
    assert run(2, on_a_mount, tmp_path)[0] == faults.files_in(tmp_path)


def test_a_kill_at_every_call_of_a_store_without_atomic_writes(tmp_path, monkeypatch):
    def photographed(system, real, *args, **kwargs):
        with lock:
            faults.photograph(folder, album)
            result = real(system, *args, **kwargs)
            faults.photograph(folder, album)
            return result

    folder, album, lock, trained = tmp_path / "c", tmp_path / "album", threading.RLock(), start("single")
    album.mkdir()
    trained.booster.save_checkpoint(f"remote://{folder}", trained.train(1).state, metadata={"step": 1})
    for name in ("_open", "rm_file"):
        monkeypatch.setattr(Remote, name, partialmethod(photographed, getattr(Remote, name)))
    trained.booster.save_checkpoint(f"remote://{folder}", trained.train(1).state, metadata={"step": 2})
    assert_old_then_new([step_held_by(each) for each in faults.photographs(album)], 1, 2)


class Ranges(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        path, span = self.translate_path(self.path), re.findall(r"\d+", self.headers["Range"] or "")
        if not span or not os.path.isfile(path):
            return super().do_GET()
        data = Path(path).read_bytes()[int(span[0]) : int(span[1]) + 1]
        self.send_response(206)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def test_a_web_server_can_be_read_and_not_written(tmp_path):
    booster, saved, loaded = Booster("cpu"), large(1, 600), large(2, 600)
    booster.save_model(saved, tmp_path / "m.safetensors")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Ranges, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/m.safetensors?signature=hidden"
        booster.load_model(loaded, url)
        with pytest.raises(CheckpointError, match="read-only") as caught:
            booster.save_model(saved, url)
        server.shutdown()
    assert_same(values_of(loaded), values_of(saved))
    assert "hidden" not in str(caught.value)
