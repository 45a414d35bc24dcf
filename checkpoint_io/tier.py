"""A run's folder as all ranks see it together, whether they share it or each host has its own."""

from booster.checkpoint_io.disks import Disks, find_disks
from booster.checkpoint_io.retention import Record
from booster.checkpoint_io.run_folder import RunFolder, Survey
from booster.checkpoint_io.storage.url import Location
from booster.checkpoint_io.team import Team


class Tier:
    """Every rank makes every call."""

    def __init__(self, folder: RunFolder, team: Team) -> None:
        """Keeps other jobs out until the folder is released, and clears away what dead saves left."""
        self.folder = folder
        self.disks: Disks = find_disks(team, folder.root)
        self.known = Survey([], {})
        """The last survey."""
        try:
            self.disks.act(team, lambda: folder.claim(team.tick))
            if not self.disks.shared:
                self.survey(team)
            self.disks.act(team, lambda: folder.tidy(self.known.ids, team.tick))
        except BaseException:
            folder.release()
            raise

    def survey(self, team: Team) -> Survey:
        """A checkpoint is committed if any disk says so."""
        self.known = self.disks.ask(team, self.folder.survey, _merge)
        return self.known

    def begin(self, team: Team, step: int) -> int:
        """Before a save. Returns the highest sequence number so far."""
        survey = self.survey(team)
        self.disks.act(team, lambda: self.folder.begin(step, survey.ids, team.tick))
        return max((record.sequence for record in survey.records), default=0)

    def committed(self, team: Team, step: int) -> None:
        self.disks.act(team, lambda: self.folder.committed(step))
        usable = self.folder.usable(self.survey(team).records)
        expired = self.folder.retention.expired(usable)
        self.disks.act(team, lambda: self.folder.prune([record.step for record in expired], team.tick))
        self.known = self.known._replace(records=[record for record in self.known.records if record not in expired])

    def newest(self) -> Location | None:
        """As of the last survey."""
        return next((self.folder.path(record.step) for record in self.folder.usable(self.known.records)), None)

    def records(self) -> list[Record]:
        """One rank alone may ask. What other hosts hold is then known only as of the last save or resume."""
        return self.folder.usable(self.folder.survey().records if self.disks.shared else self.known.records)


def _merge(surveys: list[Survey]) -> Survey:
    newest_last = sorted((record for survey in surveys for record in survey.records), key=_order)
    records = {record.step: record for record in newest_last}
    broken = {step: why for survey in surveys for step, why in survey.broken.items() if step not in records}
    ids = {each for survey in surveys for each in survey.ids}
    return Survey(sorted(records.values(), key=_order, reverse=True), broken, frozenset(ids))


def _order(record: Record) -> tuple[int, int]:
    return record.sequence, record.step
