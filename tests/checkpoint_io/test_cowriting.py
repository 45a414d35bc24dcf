"""Several ranks write one weights file, each its own stripes."""

import contextlib
import errno
import os
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel

from booster import Booster, CheckpointError
from booster.checkpoint_io import CheckpointIO
from booster.checkpoint_io.core.buffers import CHUNK_BYTES
from booster.checkpoint_io.distributed.communicator import Communicator
from booster.checkpoint_io.distributed.host_windows import HostWindows
from booster.checkpoint_io.planning import stripes
from booster.checkpoint_io.save.cowriting import CowrittenFile
from booster.checkpoint_io.save.exchange import ChunkExchange
from booster.checkpoint_io.storage import fs, posix
from tests import faults
from tests.checkpoint_io.test_crashes import assert_old_then_new
from tests.ranks import run
from tests.training import assert_same, rank, values_of


def weights(seed=0):
    """Shards of several chunks that start at odd places, beside small tensors and a second type."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(1021, 3301), nn.Linear(3301, 401), nn.Linear(401, 7))
    model.register_buffer("steps", torch.arange(5))
    return model


@contextlib.contextmanager
def counting_sent_bytes():
    """Those that leave this rank in any way, and those of them that cross a socket."""
    sent, send, transmit = ([], []), ChunkExchange.send, Communicator.send

    def count(exchange, fragments, *args):
        sent[0].extend(fragment.nbytes for fragment in fragments)
        send(exchange, fragments, *args)

    with (
        mock.patch.object(ChunkExchange, "send", count),
        mock.patch.object(Communicator, "send", lambda *args: (sent[1].append(args[1].nbytes), transmit(*args))),
    ):
        yield sent


SAVES = {
    "sharded": {"shard": True},
    "small shards": {"shard": True, "size_per_shard": 6, "use_async": True},
    "single.safetensors": {},
    "cast": {"shard": True, "dtype": "bf16"},
}


def save_in_all_ways(folder, hosts=None, parallel=False, fuse=False, sandboxed=False, **environment):
    os.environ |= environment
    os.environ["BOOSTER_PARALLEL_FILE_SYSTEM"] = str(int(parallel))
    if hosts is not None:
        posix.host_id = lambda: hosts[rank()]
    if fuse:
        posix.is_fuse = lambda path: True
    if sandboxed and rank() == 1:
        HostWindows._open = lambda *args: False
    booster = Booster("cpu", plugin="zero3")
    model = booster.boost(weights())[0]
    with counting_sent_bytes() as sent:
        for name, options in SAVES.items():
            booster.save_model(model, folder / name, **options)
        booster.wait()
    return list(map(sum, sent))


def test_only_edges_travel_and_the_files_are_the_same(tmp_path):
    def sent(name, **options):
        return torch.tensor(run(3, save_in_all_ways, tmp_path / name, **options)).sum(0).tolist()

    everything, over_sockets = sent("by owners", fuse=True)
    assert over_sockets < 0.02 * everything
    assert 0.5 * everything < sent("sandboxed", fuse=True, sandboxed=True)[1] < 0.9 * everything
    assert everything > 2 * sum(parameter.nbytes for parameter in weights().parameters())
    assert sent("one host")[0] < 0.1 * everything
    assert 0.4 * everything < sent("two hosts", hosts="aab", BOOSTER_IO_WINDOW_MIB="8")[1] < 0.9 * everything
    assert sent("parallel", hosts="abc", parallel=True, BOOSTER_IO_THREADS="1")[0] < 0.1 * everything
    for name in ("sandboxed", "one host", "two hosts", "parallel"):
        assert faults.files_in(tmp_path / name) == faults.files_in(tmp_path / "by owners")
    assert_same(load_file(tmp_path / "one host" / "single.safetensors"), dict(weights().state_dict()))
    Booster("cpu").load_model(loaded := weights(1), tmp_path / "one host" / "sharded")
    assert_same(values_of(loaded), values_of(weights()))


def diverged(folder):
    """The only NaN is in the middle of rank 1's shard, and a finite save follows through the same buffers."""
    booster = Booster("cpu", plugin="zero3")
    model = booster.boost(weights())[0]
    shard = model.module[0].weight.to_local().detach()
    shard[800] = torch.nan if rank() == 1 else 0
    with pytest.warns(UserWarning, match=r"NaN.*0\.weight") if rank() == 0 else contextlib.nullcontext():
        booster.save_model(model, folder / "model.safetensors")
    shard[800] = 0
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        booster.save_model(model, folder / "model.safetensors")


def test_a_cowriter_finds_nan_weights(tmp_path):
    run(2, diverged, tmp_path)


def diverged_in_one_stage(folder):
    """Rank 1 writes a part of rank 0's stage, of whose weights it knows nothing."""
    stage = nn.ModuleDict({f"{rank()}_{number}": nn.Linear(256, 1 if rank() else 512) for number in range(16)})
    stage[f"{rank()}_15"].weight.detach()[-1, -1] = 0 if rank() else torch.nan
    spy = mock.patch.object(CowrittenFile, "write", autospec=True, side_effect=CowrittenFile.write)
    with spy as write, pytest.warns(UserWarning, match=r"NaN.*0_15") if rank() == 0 else contextlib.nullcontext():
        CheckpointIO().save_model(stage, folder / "model.safetensors")
    return write.call_count


def test_so_does_one_that_holds_no_part_of_the_weight(tmp_path):
    assert all(run(2, diverged_in_one_stage, tmp_path))


def failures(folder):
    def is_data(descriptor, data, offset):
        return len(data) > CHUNK_BYTES // 8

    def another_jobs_file(path, size, save_id):
        return create(path, size, "0" * len(save_id))._replace(id=save_id)

    booster, create = Booster("cpu", plugin="zero3", checkpoint_timeout=20), fs.LOCAL.create_shared
    old, new = (booster.boost(weights(seed))[0] for seed in (0, 1))
    booster.save_model(old, folder / "model.safetensors")
    before = faults.files_in(folder)
    for who, fault, words in [
        (0, faults.failing("fallocate"), "No space"),
        (0, faults.failing("pwrite", errno.EIO, is_data), "Input/output"),
        (1, faults.failing("pwrite", errno.EIO, is_data), r"Input/output.*on rank 1"),
        (1, faults.failing("fsync", errno.EIO), r"Input/output.*on rank 1"),
        (0, faults.failing("ftruncate", errno.EIO), "Input/output"),
        (0, mock.patch.object(fs.LOCAL, "create_shared", another_jobs_file), "is not the file that this save"),
    ]:
        with fault if rank() == who else contextlib.nullcontext(), pytest.raises(CheckpointError, match=words):
            booster.save_model(new, folder / "model.safetensors")
        assert rank() or faults.files_in(folder) == before, words


def test_a_failure_of_any_writer_fails_the_save_and_leaves_the_old_file(tmp_path):
    run(2, failures, tmp_path)


def photographed(folder, album, options):
    """Returns how many chunks of stripes this rank wrote."""
    stripes.MIN_STRIPE_BYTES = 8 << 10
    booster = Booster("cpu", plugin="zero3")
    old, new = (booster.boost(gpt2(seed))[0] for seed in (1, 2))
    booster.save_model(old, folder, **options)
    spy = mock.patch.object(CowrittenFile, "write", autospec=True, side_effect=CowrittenFile.write)
    with faults.photographing(folder, album), spy as write:
        booster.save_model(new, folder, **options)
    return write.call_count


def gpt2(seed):
    torch.manual_seed(seed)
    return GPT2LMHeadModel(
        GPT2Config(n_embd=40, n_layer=1, n_head=2, vocab_size=301, n_positions=8, bos_token_id=1, eos_token_id=1)
    )


@pytest.mark.slow_except("options0")
@pytest.mark.parametrize("options", [{"shard": True}, {}])
def test_a_crash_at_any_operation_leaves_all_old_or_all_new(tmp_path, options):
    folder, album, booster, outcomes = tmp_path / "c", tmp_path / "album", Booster("cpu"), []
    folder.mkdir()
    assert all(run(2, photographed, folder, album, options))
    models, loaded = {seed: gpt2(seed) for seed in (1, 2)}, gpt2(3)
    for each in (*faults.photographs(album), folder):
        booster.load_model(loaded, each)
        outcomes.append(1 if loaded.lm_head.weight.equal(models[1].lm_head.weight) else 2)
        for reader in (loaded, GPT2LMHeadModel.from_pretrained(each)):
            assert_same(values_of(reader), values_of(models[outcomes[-1]]))
        booster.save_model(models[1], each)
        assert len(faults.files_in(each)) == 3, "something was left behind"
    assert_old_then_new(outcomes, 1, 2, at_least=8)


def order_of_flushes(folder):
    def note(name, descriptor, *args):
        if os.readlink(f"/proc/self/fd/{descriptor}").endswith(".tmp"):
            with open(folder / "log", "a") as log:
                print(rank(), "header" if name == "pwrite" and args[1] == 0 else name, file=log)

    booster = Booster("cpu", plugin="zero3")
    model = booster.boost(weights())[0]
    booster.save_model(model, folder / "model.safetensors")  # It also tries the file system out.
    with faults.before(["pwrite", "fsync"], note):
        booster.save_model(model, folder / "model.safetensors")


def test_cowriters_flush_before_the_header_is_written_and_flushed(tmp_path):
    run(2, order_of_flushes, tmp_path)
    log = (tmp_path / "log").read_text().splitlines()
    assert [line for line in log if line.startswith("1")][-2:] == ["1 pwrite", "1 fsync"]
    assert log[-2:] == ["0 header", "0 fsync"]


def written_from(folder, use_async):
    """Returns the share of the checkpoint's bytes that were copied once more on their way to the disk."""
    booster = Booster("cpu", plugin="zero3")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(7, 5), nn.Linear(2048, 6000), nn.Linear(3, 3))
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), momentum=0.9))
    for parameter in model.parameters():
        parameter.grad = parameter.detach() * 2
    optimizer.step()
    copied, assemble = [], ChunkExchange.assemble

    def count(exchange, sources, *args):
        copied.extend(fragment.nbytes for fragments in sources.values() for fragment in fragments)
        return assemble(exchange, sources, *args)

    with mock.patch.object(ChunkExchange, "assemble", count):
        booster.save_checkpoint(folder, {"model": model, "optimizer": optimizer}, use_async=use_async)
        booster.wait()
    return sum(copied) / (2048 * 6000 * 4)


def test_a_snapshot_is_written_from_where_it_lies(tmp_path):
    assert min(run(2, written_from, tmp_path / "live", False)) > 0.99
    assert max(run(2, written_from, tmp_path / "staged", True)) < 0.3
    live, staged = (faults.files_in(tmp_path / name) for name in ("live", "staged"))
    assert all(staged[name] == live[name] for name in live if name.endswith(".safetensors") and "_rng" not in name)
