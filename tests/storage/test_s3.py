"""Checkpoints in a bucket: round trips, the shape of the traffic, crashes, and a store that misbehaves."""

import json
import logging
import os
import pickle
import shutil
import signal
import sys
import traceback
from collections import Counter
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from booster import (
    Booster,
    CheckpointDamagedError,
    CheckpointError,
    CheckpointManager,
    CheckpointMissingError,
    read_tensors,
)
from booster.checkpoint_io.storage import lease
from booster.checkpoint_io.storage.s3 import backend, multipart
from booster.cli import main
from tests import faults
from tests.checkpoint_io.test_crashes import assert_old_then_new, reference, step_held_by, trained_alone
from tests.checkpoint_io.test_huggingface import build, open_strictly
from tests.ranks import run
from tests.s3 import KEY, SECRET
from tests.training import assert_same, start, values_of

MIB = 1 << 20


def large(seed=0, rows=2200):
    """Three parts of an upload."""
    torch.manual_seed(seed)
    return torch.nn.Linear(2048, rows)


def save_all(plugin, url, options):
    trained = start(plugin, booster={"storage_options": options}).train(2)
    trained.booster.save_checkpoint(url, trained.state, metadata={"step": 2}, use_async=True)
    return trained.values(), trained.booster.wait()


def load_all(plugin, url, options):
    loaded = start(plugin, seed=5)
    assert loaded.booster.load_checkpoint(url, loaded.state, storage_options=options) == {"step": 2}
    return loaded.values()


def test_a_whole_run_moves_between_plugins_and_leaves_no_local_folder(bucket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved = run(2, save_all, "zero3", f"{bucket.url}/a run/é", bucket.options)[0][0]
    assert not os.listdir(tmp_path)
    assert_same(run(3, load_all, "zero1", f"{bucket.url}/a run/é/", bucket.options)[0], saved)
    assert step_held_by(bucket.download("a run/é/", tmp_path)) == 2
    assert not any(secret.encode() in data for data in bucket.files().values() for secret in (KEY, SECRET))


FORMS = {
    "m": {"shard": True, "size_per_shard": 0.02},
    "m/": {},
    "m/one.safetensors": {},
    "m/one.pt": {},
    "n": {"shard": True, "use_safetensors": False},
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_model_is_saved_twice_and_loaded(bucket, tmp_path, name):
    booster, loaded, url = Booster("cpu", storage_options=bucket.options), build("gpt2"), f"{bucket.url}/{name}"
    bucket.put(f"{name[0]}/tokenizer.json", b"{}")
    for seed in (1, 2):
        booster.save_model(build("gpt2", seed), url, **FORMS[name])
        booster.save_model(build("gpt2", seed), f"{tmp_path}/local/{name}", **FORMS[name])
    booster.load_model(loaded, url)
    assert_same(values_of(loaded), values_of(build("gpt2", 2)))
    assert set(bucket.files(f"{name[0]}/")) == {"tokenizer.json", *os.listdir(tmp_path / "local" / name[0])}
    if "." not in name:
        assert_same(values_of(open_strictly(bucket.download(f"{name[0]}/", tmp_path / "copy"))), values_of(loaded))


def test_optimizers_schedulers_and_adapters(bucket, tmp_path):
    import peft

    trained, loaded, options = trained_alone(2), start("single", seed=3), {"storage_options": bucket.options}
    for kind in ("model", "optimizer", "lr_scheduler"):
        getattr(trained.booster, f"save_{kind}")(trained.state[kind], f"{bucket.url}/{kind}", **options)
        getattr(loaded.booster, f"load_{kind}")(loaded.state[kind], f"{bucket.url}/{kind}", **options)
    assert_same(loaded.values(), trained.values())
    model = loaded.booster.enable_lora(build("llama"), lora_config=peft.LoraConfig(init_lora_weights=False))
    loaded.booster.save_lora_as_pretrained(model, f"{bucket.url}/lora", **options)
    assert_same(
        values_of(peft.PeftModel.from_pretrained(build("llama"), bucket.download("lora/", tmp_path))), values_of(model)
    )


def test_other_libraries_files(bucket, tmp_path):
    import torch.distributed.checkpoint as dcp

    model, booster = build("gpt2", 1), Booster("cpu", storage_options=bucket.options)
    model.save_pretrained(tmp_path / "hf", max_shard_size=20_000)
    torch.save({"model": model.state_dict()}, tmp_path / "plain.pt")
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    bucket.upload(tmp_path, "")
    for name in ("hf", "plain.pt", "dcp"):
        booster.load_model(loaded := build("gpt2"), f"{bucket.url}/{name}")
        assert_same(values_of(loaded), values_of(model))


def test_a_large_file_streams_in_parts_and_loads_in_ranges(bucket, monkeypatch):
    booster, saved, loaded = Booster("cpu", storage_options=bucket.options), large(), large(1)
    monkeypatch.setattr("tempfile.mkdtemp", None)  # no local copy
    booster.save_model(saved, bucket.url, shard=True)
    parts = {int(each.query["partNumber"][0]): each.size for each in bucket.log if "partNumber" in each.query}
    assert [parts[1], parts[2], len(parts)] == [8 * MIB, 8 * MIB, 3] and not bucket.uploads
    booster.load_model(loaded, bucket.url)
    assert_same(values_of(loaded), values_of(saved))
    bucket.log.clear()
    assert read_tensors(bucket.url, "bias", storage_options=bucket.options)["bias"].equal(saved.bias)
    assert sum(fetched(bucket, ".safetensors")) < 200_000


def fetched(bucket, suffix):
    spans = (
        each.headers["range"][6:].split("-")
        for each in bucket.log
        if each.method == "GET" and each.key.endswith(suffix)
    )
    return [int(last) + 1 - int(first) for first, last in spans]


def load_shards(url, options, model):
    booster = Booster("cpu", plugin="zero3", storage_options=options)
    booster.load_model(booster.boost(model())[0], url)


def layers():
    return torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(100)), torch.nn.Linear(1024, 4096))


def test_ranks_fetch_their_share_in_few_requests(bucket):
    Booster("cpu").save_model(layers(), bucket.url, shard=True, storage_options=bucket.options)
    size = sum(map(len, bucket.files().values()))
    run(2, load_shards, bucket.url, bucket.options, layers)
    assert size * 0.95 < sum(ranges := fetched(bucket, ".safetensors")) < size * 1.2 and len(ranges) < 16


def test_a_large_single_file_is_replaced_by_a_copy_on_the_server(bucket, monkeypatch):
    monkeypatch.setattr(backend, "COPY_PART", 6 * MIB)
    booster, url = Booster("cpu", storage_options=bucket.options), f"{bucket.url}/m.safetensors"
    for seed in (1, 2):
        booster.save_model(large(seed), url)
    booster.load_model(loaded := large(), url)
    assert_same(values_of(loaded), values_of(large(2)))
    assert list(bucket.files()) == ["m.safetensors"] and not bucket.uploads
    assert sum("x-amz-copy-source-range" in each.headers for each in bucket.log) == 6


@given(st.integers(1, 48 << 40))
def test_parts_keep_to_the_limits_of_s3(size):
    part = multipart.part_size(size, multipart.PART)
    assert 5 * MIB <= part <= 5 << 30 and -(-size // part) <= 10_000


def test_listings_are_paged_and_fresh(bucket):
    booster, model = Booster("cpu", storage_options=bucket.options), torch.nn.Linear(2, 2)
    with pytest.raises(CheckpointMissingError, match="does not exist"):
        booster.load_model(model, f"{bucket.url}/m")
    for number in range(1001):
        bucket.put(f"m/a{number}", b"")
    for _ in range(2):
        booster.save_model(model, f"{bucket.url}/m", shard=True)
    booster.load_model(model, f"{bucket.url}/m")
    assert len(bucket.files()) == 1003 and any("continuation-token" in each.query for each in bucket.log)


@pytest.mark.slow_except("False")
@pytest.mark.parametrize("existing", [False, True])
def test_a_kill_at_every_request_leaves_all_old_or_all_new(bucket, tmp_path, existing):
    def save(step, name="c"):
        trained, url = trained_alone(step), f"{bucket.url}/{name}"
        trained.booster.save_checkpoint(url, trained.state, metadata={"step": step}, storage_options=bucket.options)

    moments, outcomes = [], []
    if existing:
        save(1)
    bucket.rule = lambda request: moments.append(bucket.files("c/")) if request.changes else None
    save(2)
    bucket.rule = lambda request: None
    for number, files in enumerate([*moments, bucket.files("c/")]):
        for name, data in files.items():
            bucket.put(f"{number}/{name}", data)
        outcomes.append(step_held_by(bucket.download(f"{number}/", tmp_path / str(number))))
        if number % 3 == 0:
            loaded = start("single", booster={"storage_options": bucket.options})
            if outcomes[-1]:
                loaded.booster.load_checkpoint(f"{bucket.url}/{number}", loaded.state)
                assert_same(loaded.values(), reference(outcomes[-1]))
            save(3, number)
            assert len(bucket.files(f"{number}/")) == 9
    assert_old_then_new(outcomes, 1 if existing else None, 2)


@pytest.mark.slow_except("fault[12]|reply")
@pytest.mark.parametrize(
    "fault",
    [(503, "SlowDown"), (500, "InternalError"), (429, "TooManyRequests"), "drop", "drop the reply", "cut the reply"],
)
def test_every_request_fails_once(bucket, impatient, fault):
    seen, booster = Counter(), Booster("cpu", storage_options=bucket.options)

    def rule(request):
        seen[name := (*request[:2], str(request.query), request.headers.get("range"))] += 1
        return fault if seen[name] == 1 else None

    bucket.rule = rule
    booster.save_checkpoint(bucket.url, {"model": large(1, 1100)})
    seen.clear()
    booster.load_checkpoint(bucket.url, {"model": (loaded := large(0, 1100))})
    assert_same(values_of(loaded), values_of(large(1, 1100)))
    assert max(seen.values()) > 1


def test_the_pauses_grow_and_leave_the_random_state_alone(bucket, monkeypatch):
    import random

    pauses, state = [], random.getstate()
    monkeypatch.setattr("booster.checkpoint_io.storage.retry.time", type("time", (), {"sleep": pauses.append}))
    bucket.rule = lambda request: (500, "InternalError")
    with pytest.raises(CheckpointError, match=r"kept failing.*500"):
        read_tensors(f"{bucket.url}/m", storage_options=bucket.options)
    assert len(pauses) == 11 and pauses[0] <= 0.1 and pauses[-1] >= 5 and random.getstate() == state


def save_large(url, options, seed, fails=None):
    booster = Booster("cpu", plugin="ddp", storage_options=options)
    model = booster.boost(torch.nn.Sequential(large(seed, 1100), large(seed + 1, 1100)))[0]
    if fails is None:
        return booster.save_model(model, url, shard=True)
    with pytest.raises(CheckpointError, match=fails):
        booster.save_model(model, url, shard=True)


def test_a_failed_upload_is_aborted_on_all_ranks_and_the_old_checkpoint_stays(bucket):
    run(2, save_large, bucket.url, bucket.options, 1)
    before = bucket.files()
    bucket.rule = lambda r: (
        (400, "QuotaExceeded") if "00002-of" in r.key and r.query.get("partNumber") == ["1"] else None
    )
    run(2, save_large, bucket.url, bucket.options, 5, r"QuotaExceeded.*on rank 1")
    assert bucket.files() == before and not bucket.uploads


def die_in_an_upload(url, options):
    multipart.Upload.complete = lambda self: os.kill(os.getpid(), signal.SIGKILL)
    save_large(url, options, 1)


def test_the_next_save_aborts_the_uploads_of_a_killed_one(bucket):
    run(1, die_in_an_upload, bucket.url, bucket.options, may_die=True)
    assert bucket.uploads
    Booster("cpu").save_model(torch.nn.Linear(2, 2), bucket.url, shard=True, storage_options=bucket.options)
    assert not bucket.uploads


def save_sharded(url, options, seed, fails=None):
    """Returns how many parts this rank has uploaded."""
    booster = Booster("cpu", plugin="zero3", storage_options=options)
    model = booster.boost(large(seed, 3300))[0]
    spy = mock.patch.object(multipart.Upload, "send", autospec=True, side_effect=multipart.Upload.send)
    with spy as send, pytest.raises(CheckpointError, match=fails) if fails else nullcontext():
        booster.save_model(model, url, shard=True)
    return send.call_count


def test_ranks_upload_the_parts_of_one_file_and_a_kill_or_a_failure_leaves_the_old_one(bucket, tmp_path):
    def seed_held_by(files):
        shutil.rmtree(tmp_path / "m", ignore_errors=True)
        (tmp_path / "m").mkdir()
        for name, data in files.items():
            (tmp_path / "m" / name).write_bytes(data)
        Booster("cpu").load_model(loaded := large(0, 3300), tmp_path / "m")
        return next(seed for seed in (1, 2) if loaded.weight.equal(large(seed, 3300).weight))

    assert run(2, save_sharded, bucket.url, bucket.options, 1) == [2, 2]
    parts = {int(each.query["partNumber"][0]): each.size for each in bucket.log if "partNumber" in each.query}
    assert [parts[1], parts[2], parts[3], len(parts)] == [8 * MIB] * 3 + [4]
    before = bucket.files()
    for number, rank in ("3", 1), ("1", 0):
        bucket.rule = lambda r, n=number: (400, "QuotaExceeded") if r.query.get("partNumber") == [n] else None
        run(2, save_sharded, bucket.url, bucket.options, 2, f"QuotaExceeded.*on rank {rank}")
        assert bucket.files() == before and not bucket.uploads
    moments = []
    bucket.rule = lambda request: moments.append(bucket.files()) if request.changes else None
    run(2, save_sharded, bucket.url, bucket.options, 2)
    assert_old_then_new([seed_held_by(files) for files in (*moments, bucket.files())], 1, 2)


def resume_large(url, options, seed, full_disk=False):
    """Returns the weights and the momentum. The first run saves them."""
    booster = Booster("cpu", plugin="ddp", storage_options=options)
    model = large(seed)
    model, optimizer, *_ = booster.boost(model, torch.optim.SGD(model.parameters(), momentum=0.9))
    with CheckpointManager(booster, url, {"model": model, "optimizer": optimizer}) as manager:
        with faults.failing("pwrite", when=lambda _, data, at: len(data) > 4096) if full_disk else nullcontext():
            step = manager.resume()
        if not step:
            booster.backward(model(torch.ones(2048)).sum(), optimizer)
            optimizer.step()
            manager.save(1)
    return values_of(model, optimizer)


def test_a_host_downloads_each_byte_once_to_verify_and_resume(bucket):
    saved = run(2, resume_large, bucket.url, bucket.options, 1)[0]
    size = sum(len(data) for name, data in bucket.files().items() if name.endswith(".safetensors"))
    for full_disk, downloads in (False, 1), (True, 1.5):
        bucket.log.clear()
        assert_same(run(2, resume_large, bucket.url, bucket.options, 2, full_disk), [saved] * 2)
        assert sum(fetched(bucket, ".safetensors")) == pytest.approx(downloads * size, rel=0.03)


def refused(url, options, bad_options):
    trained, texts = start("ddp"), []
    booster = trained.booster
    for place, given_options, words in [
        (url, bad_options, f"Access to {url}.*was refused"),
        ("s3://no-such-bucket/c", options, "bucket 'no-such-bucket'.*does not exist"),
        (url.replace("//", f"//{KEY}:{SECRET}@"), options, "takes no credentials"),
    ]:
        for call in (
            partial(booster.save_checkpoint, place, trained.state),
            partial(booster.load_checkpoint, place, trained.state),
            partial(booster.load_model, trained.model, place),
            lambda place=place, **more: CheckpointManager(booster, place, trained.state, **more).resume(),
        ):
            with pytest.raises(CheckpointError, match=words) as caught:
                call(storage_options=given_options)
            assert type(caught.value) is not CheckpointMissingError
            texts += traceback.format_exception(caught.value)
    return "".join(texts)


def test_bad_credentials_and_a_missing_bucket_fail_at_once_on_every_rank_without_secrets(bucket):
    bad = {**bucket.options, "key": "WRONGACCESSKEY"}
    for text in run(2, refused, f"{bucket.url}/c", bucket.options, bad):
        assert "InvalidAccessKeyId" in text and not any(secret in text for secret in (KEY, SECRET, bad["key"]))
    assert len(bucket.log) < 60  # one retried request would be 12


def test_credentials_stay_out_of_logs_and_pickles(bucket, caplog):
    trained = start("single")
    with (
        caplog.at_level(logging.INFO),
        CheckpointManager(trained.booster, bucket.url, {}, storage_options=bucket.options) as manager,
    ):
        manager.save(1, {"where": manager.path(1)})
    shown = f"{caplog.text} {manager.path(1)!r} {pickle.dumps(manager.path(1))} {bucket.files()}"
    assert KEY not in shown and SECRET not in shown and f"{bucket.url}/step-000000001" in shown


def test_damage_in_a_bucket(bucket):
    booster, model, key = (
        Booster("cpu", storage_options=bucket.options),
        torch.nn.Linear(50, 50),
        "model-00001-of-00001.safetensors",
    )
    booster.save_model(model, bucket.url, shard=True)
    data = bucket.files()[key]
    for damage in (data[:-1] + b"x", data[:-1], b"", None):
        bucket.delete(key) if damage is None else bucket.put(key, damage)
        with pytest.raises(CheckpointDamagedError, match=f"{bucket.url}/{key}"):
            booster.load_model(model, bucket.url)


def managed(url, options, steps, die=False):
    trained = start("zero3", seed=steps)
    with CheckpointManager(trained.booster, url, trained.state, keep_last=2, storage_options=options) as manager:
        trained.step, values = manager.resume(), trained.values()
        for _ in range(steps):
            manager.save(trained.train(1).step)
        manager.wait()
        if die:
            os.kill(os.getpid(), signal.SIGKILL)
        return manager.steps(), values, trained.values()


def test_the_manager_prunes_resumes_and_skips_damage(bucket):
    steps, _, values = run(2, managed, f"{bucket.url}/run", bucket.options, 3)[0]
    assert steps == [2, 3] and {name[:14] for name in bucket.files("run/")} == {"step-000000002", "step-000000003"}
    run(1, managed, f"{bucket.url}/run", bucket.options, 1, True, may_die=True)
    bucket.put("run/step-000000004/lr_scheduler", b"{}")
    assert_same(run(1, managed, f"{bucket.url}/run", bucket.options, 0)[0][1], values)


def test_a_second_job_is_kept_out_and_a_dead_ones_lease_expires(bucket, monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.2)
    booster, other = Booster("cpu", storage_options=bucket.options), json.dumps({"token": "x", "machine": "y"}).encode()
    bucket.put(".booster-lock", other)
    with CheckpointManager(booster, bucket.url, {}, use_async=False) as manager:
        monkeypatch.setattr(lease, "RENEW_SECONDS", 0.5)
        with pytest.raises(CheckpointError, match="Another live job"):
            CheckpointManager(booster, bucket.url, {}).resume()
        manager.save(1)
        bucket.rule = lambda request: bucket.put(".booster-lock", other)
        with pytest.raises(CheckpointError, match="has taken over"):
            manager.save(2)
    assert bucket.files()[".booster-lock"] == other


def test_the_command_line(bucket, tmp_path, capsys):
    def booster(*arguments):
        options = [f"{name}={value}" for name, value in bucket.options.items()]
        return main([*map(str, arguments), "--storage-options", *options])

    Booster("cpu").save_checkpoint(tmp_path / "c", {"model": build("gpt2", 1)})
    url = f"{bucket.url}/run/step-000000001"
    assert booster("convert", tmp_path / "c", url) == booster("diff", tmp_path / "c", url) == 0
    assert booster("convert", url, f"{bucket.url}/hf", "--to=hf") == booster("convert", url, f"{bucket.url}/a.pt") == 0
    assert booster("verify", f"{bucket.url}/hf") == booster("diff", f"{bucket.url}/a.pt", f"{bucket.url}/hf") == 0
    assert_same(values_of(open_strictly(bucket.download("hf/", tmp_path / "hf"))), values_of(build("gpt2", 1)))
    assert main(["inspect", f"{bucket.url}/run", "--storage-options", json.dumps(bucket.options)]) == 0
    bucket.delete("run/step-000000001/modeling/config.json")
    assert booster("verify", f"{bucket.url}/run") == 1 and f"{url}/modeling/config.json" in capsys.readouterr().out
    assert main(["inspect", url, "--storage-options", f"{{secret: {SECRET}}}"]) == 2
    for wrong in (["--storage-options", "secret", SECRET], [f"--secret={SECRET}"]):
        with pytest.raises(SystemExit):
            main(["inspect", url, *wrong])
    assert SECRET not in "".join(capsys.readouterr())


def test_credentials_for_a_prefix_can_clear_up_after_a_kill(bucket):
    booster, url = Booster("cpu", storage_options=bucket.options), f"{bucket.url}/team/a/m.safetensors"
    bucket.rule = lambda r: None if (r.key or r.query["prefix"][0]).startswith("team/") else (403, "AccessDenied")
    bucket.put("team/a/.m.safetensors.0123456789abcdef.tmp", b"")
    booster.save_model(torch.nn.Linear(2, 2), url)
    assert list(bucket.files()) == ["team/a/m.safetensors"]


def test_without_s3fs(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(CheckpointError, match=r"booster-train\[s3\]"):
        read_tensors("s3://bucket/m")
