"""The ranks' talk before a save. What several ranks would say alike, only one of them says."""

import secrets
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from xxhash import xxh3_128_digest

from booster.checkpoint_io.draft import Content, Draft
from booster.checkpoint_io.errors import CheckpointError
from booster.checkpoint_io.plan import Plan, Request, make_plan
from booster.checkpoint_io.shares import Share, share_of
from booster.checkpoint_io.storage.url import relative
from booster.checkpoint_io.team import Team
from booster.checkpoint_io.tilings import Holding, Outline

T = TypeVar("T")

_KEPT = 4
"""Plans, as a script may save a model, an optimizer and a whole run in turn."""


class Agreed(NamedTuple):
    name: str
    plan: Plan
    share: Share


class Greeting(NamedTuple):
    entries: list[str]
    fingerprints: dict[str, str]
    known_plan: str | None


_plans: dict[object, Agreed] = {}


def digest(value: object) -> bytes:
    return xxh3_128_digest(repr(value).encode(errors="backslashreplace"))


def agree_on_plan(team: Team, draft: Draft, holdings: Sequence[Holding]) -> Agreed:
    """The last plan for these names, shapes, types and placements serves again if it is the same on all ranks."""
    question = (team.rank, team.size, *holdings, *((each.whole, each.target.shard_bytes) for each in draft.sets))
    known = _plans.pop(question, None)
    entries = [relative(each.target.entry, draft.root or each.target.folder) for each in draft.sets]
    greeting = Greeting(entries, draft.fingerprints, known and known.name)
    if not team.lead(greeting, lambda greetings: [compare(greetings)] * team.size) or known is None:
        name, plan = _plan_anew(team, draft, holdings)
        known = Agreed(name, plan, team.run(lambda: share_of(plan, team.rank)))
    _plans[question] = known
    if len(_plans) > _KEPT:
        del _plans[next(iter(_plans))]
    return known


def compare(greetings: list[Greeting]) -> bool:
    """Whether all ranks know one plan."""
    first = greetings[0]
    for rank, other in enumerate(greetings):
        if other.entries != first.entries:
            odd = min({*other.entries} ^ {*first.entries} or first.entries)
            raise CheckpointError(
                f"Ranks 0 and {rank} disagree about saving {odd}. Pass the same arguments on every rank."
            )
    for name, fingerprint in first.fingerprints.items():
        if any(other.fingerprints.get(name) != fingerprint for other in greetings):
            warnings.warn(
                f"{name} differs between ranks, and only that of rank 0 is saved. Wrap it in booster.PerRank to keep "
                "each rank's.",
                stacklevel=1,
            )
    return first.known_plan is not None and all(other.known_plan == first.known_plan for other in greetings)


def _first_with_each(team: Team, digests: list[bytes]) -> tuple[list[bool], list[list[int]]]:
    """For each digest, whether no lower rank has it there. The coordinator also learns each rank's first ones."""
    firsts: list[list[int]] = []

    def find(by_rank: list[list[bytes]]) -> list[list[bool]]:
        seen: dict[tuple[int, bytes], int] = {}
        firsts.extend([seen.setdefault(key, rank) for key in enumerate(own)] for rank, own in enumerate(by_rank))
        return [[first == rank for first in own] for rank, own in enumerate(firsts)]

    return team.lead(digests, find), firsts


def _plan_anew(team: Team, draft: Draft, holdings: Sequence[Holding]) -> tuple[str, Plan]:
    speaks, firsts = _first_with_each(team, [digest(holding.outline) for holding in holdings])

    def make(by_rank: list[list[Holding]]) -> list[tuple[str, Plan]]:
        def outline(rank: int, number: int) -> Outline:
            return by_rank[firsts[rank][number]][number].outline

        requests = [
            Request(
                [Holding(outline(rank, number), own[number].cuts) for rank, own in enumerate(by_rank)],
                each.whole,
                each.target.shard_bytes,
            )
            for number, each in enumerate(draft.sets)
        ]
        return [(secrets.token_hex(8), make_plan(requests, team.size))] * team.size

    return team.lead([h if own else Holding((), h.cuts) for h, own in zip(holdings, speaks, strict=True)], make)


def gather_contents(team: Team, draft: Draft) -> list[Content]:
    """For the coordinator, each set's content as all ranks know it together."""
    merged: list[Content] = []

    def merge(by_rank: list[list[Content | None]]) -> list[bool]:
        said = [[content for own in by_rank if (content := own[n]) is not None] for n in range(len(draft.sets))]
        merged[:] = [each.merging.merge(contents) for each, contents in zip(draft.sets, said, strict=True)]
        return [
            all(each.merging.suffices(content) for each, content in zip(draft.sets, merged, strict=True))
        ] * team.size

    def say(wanted: Callable[[int], bool]) -> bool:
        return team.lead([each.content if wanted(n) else None for n, each in enumerate(draft.sets)], merge)

    speaks, _ = _first_with_each(team, [digest(each.merging.gist(each.content)) for each in draft.sets])
    if not say(speaks.__getitem__):
        say(lambda _: True)
    return merged
