"""The planner, on random layouts."""

from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from booster import CheckpointError
from booster.checkpoint_io.core.dtypes import DTYPES
from booster.checkpoint_io.core.geometry import Box, covers_exactly
from booster.checkpoint_io.planning.fragments import fragments_of
from booster.checkpoint_io.planning.global_plan import PlanRequest, make_global_plan
from booster.checkpoint_io.planning.rank_plan import make_rank_plan
from booster.checkpoint_io.planning.tilings import WriteItem, make_local_plan
from tests.checkpoint_io.test_geometry import shapes, tilings


class Asked(NamedTuple):
    offers: list
    whole: bool
    shard_bytes: int | None


def global_plan(asked, ranks, **options):
    specs = {}
    local_plans = [[make_local_plan(offers) for offers in each.offers] for each in asked]
    local_plans = [[h._replace(specs=specs.setdefault(h.specs, h.specs)) for h in each] for each in local_plans]
    requests = [PlanRequest(own, *each[1:]) for own, each in zip(local_plans, asked, strict=True)]
    return make_global_plan(requests, ranks, **options)


def rank_plans(asked, ranks):
    plan = global_plan(asked, ranks)
    return [make_rank_plan(plan, rank) for rank in range(ranks)]


def plan_files(asked, ranks):
    return sorted(
        (file for rank_plan in rank_plans(asked, ranks) for file in rank_plan.files_to_write), key=lambda file: file.key
    )


@st.composite
def requests(draw, ranks):
    offers = [[] for _ in range(ranks)]
    for number in range(draw(st.integers(0, 6))):
        shape, dtype = draw(shapes), draw(st.sampled_from(["F32", "BF16", "U8", "I64"]))
        for box in draw(tilings(Box.whole(shape))):
            for rank in draw(st.sets(st.integers(0, ranks - 1), min_size=1)):
                offers[rank].append(WriteItem(f"t{number}", dtype, shape, box))
    return Asked(offers, draw(st.booleans()), draw(st.none() | st.integers(1, 400)))


jobs = st.integers(1, 5).flatmap(lambda ranks: st.tuples(st.lists(requests(ranks), max_size=3), st.just(ranks)))


@given(jobs)
def test_every_element_is_written_once_from_a_rank_that_holds_it(job):
    files = plan_files(*job)
    for number, request in enumerate(job[0]):
        own = [file for file in files if file.set_index == number]
        entries = [entry for file in own for entry in file.entries]
        assert len({entry.key for entry in entries}) == len(entries)
        for name, shape in {offer.name: offer.shape for offers in request.offers for offer in offers}.items():
            stored = [entry for entry in entries if entry.name == name]
            assert covers_exactly(shape, tuple(entry.box for entry in stored))
            assert covers_exactly(shape, tuple(box for entry in stored for _, box in entry.sources))
        for entry in entries:
            assert all(
                WriteItem(entry.name, entry.dtype, entry.shape, box) in request.offers[r] for r, box in entry.sources
            )
            assert not request.whole or entry.box == Box.whole(entry.shape)
        if request.shard_bytes is None:
            assert [file.owner for file in own] == [0]
        else:
            assert all(file.size <= request.shard_bytes or len({e.name for e in file.entries}) == 1 for file in own)
            assert request.whole or all(rank == f.owner for f in own for e in f.entries for rank, _ in e.sources)


@given(jobs)
def test_files_are_dense_and_aligned(job):
    for file in plan_files(*job):
        end = 0
        for entry in file.entries:
            assert entry.start == end and entry.start % DTYPES[entry.dtype].itemsize == 0
            end += entry.nbytes
        assert end == file.size


@given(jobs)
def test_senders_send_what_owners_expect(job):
    files = plan_files(*job)

    def messages(plans, sender):
        return [
            ((plan.owner, plan.first_turn + number), by_rank[sender])
            for plan in plans
            for number, by_rank in sorted(fragments_of(plan).items())
            if sender in by_rank and sender != plan.owner
        ]

    for rank, to_send in enumerate(rank_plan.files_to_send for rank_plan in rank_plans(*job)):
        assert messages(to_send, rank) == messages(files, rank)
        assert len(dict(messages(to_send, rank))) == len(messages(to_send, rank))


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.integers(1, 6), st.booleans())
def test_replicas_are_balanced_by_bytes(sizes, ranks, whole):
    offers = [WriteItem(f"t{number}", "U8", (size,), Box.whole((size,))) for number, size in enumerate(sizes)]
    loads = [0] * ranks
    for file in plan_files([Asked([offers] * ranks, whole, 10**9)], ranks):
        loads[file.owner] += file.size
    assert sum(loads) == sum(sizes) and max(loads) - min(loads) <= max(sizes)


def test_replicas_make_up_for_uneven_shares():
    own = Asked([[WriteItem("moments", "U8", (100,), Box.whole((100,)))], []], False, 10**9)
    replicas = [WriteItem(f"w{number}", "U8", (50,), Box.whole((50,))) for number in range(2)]
    files = plan_files([Asked([replicas] * 2, True, 10**9), own], 2)
    assert [(file.set_index, file.owner, file.size) for file in files] == [(0, 1, 100), (1, 0, 100)]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (WriteItem("w", "F32", (4,), Box((1,), (3,))), "overlap or leave gaps"),
        (WriteItem("w", "F32", (4,), Box((3,), (1,))), "overlap or leave gaps"),
        (WriteItem("w", "F16", (4,), Box((2,), (2,))), r"F32 \[4\] on rank 0 and F16 \[4\] on rank 1"),
    ],
)
def test_a_wrong_layout_is_refused(second, words):
    with pytest.raises(CheckpointError, match=words):
        plan_files([Asked([[WriteItem("w", "F32", (4,), Box((0,), (2,)))], [second]], False, 100)], 2)
