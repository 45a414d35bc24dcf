"""All-reduces that ranks may skip: whatever the timing, they give the true answer or say that it came too late."""

import operator
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from booster.checkpoint_io.distributed.network import Network
from booster.checkpoint_io.distributed.optimistic import OptimisticChannel, Overtaken, RanksParted


class Port:
    """A transport between threads that delivers each peer's messages in order, after random delays."""

    def __init__(self, ports, rank):
        self.ports, self.rank, self.sent = ports, rank, 0

    def open(self, peers, deliver):
        self.inboxes = {peer: SimpleQueue() for peer in peers}
        for peer in peers:
            threading.Thread(target=self.read, args=(peer, deliver), daemon=True).start()

    def read(self, peer, deliver):
        delays = random.Random(self.rank * 100 + peer)
        while (message := self.inboxes[peer].get()) is not None:
            time.sleep(delays.choice([0, 0, 0.001]))
            deliver(peer, message)
        deliver(peer, None)

    def send(self, peer, message):
        self.sent += 1
        self.ports[peer].inboxes[self.rank].put(message)
        sent = threading.Event()
        sent.set()
        return sent

    def close(self):
        for peer in self.inboxes:
            self.ports[peer].inboxes[self.rank].put(None)


def job(size):
    ports = []
    ports += [Port(ports, rank) for rank in range(size)]
    return ports, [OptimisticChannel(Network(rank, size, port), "test") for rank, port in enumerate(ports)]


@pytest.mark.parametrize("seed", range(12))
def test_every_rank_gets_the_true_answer_whoever_skips_lags_or_exits(seed):
    draws = random.Random(seed)
    size, everything = draws.randint(2, 9), 0b111
    chances = [draws.choice([0, 0.2, 0.8, 1]) for _ in range(40)]
    values = [[draws.randrange(7) if draws.random() < p else everything for _ in range(size)] for p in chances]
    ports, channels = job(size)

    def play(rank):
        answers, pauses = [], random.Random(seed * 100 + rank)
        for own in (each[rank] for each in values):
            time.sleep(pauses.choice([0, 0, 0.002]))
            try:
                answer = channels[rank].all_reduce("flags", own, operator.or_, 30, is_usual=own == everything)
            except Overtaken as error:
                if error.by_exit:  # What the others have decided is no longer known, and no longer matters.
                    return answers
                answer = None
            answers.append(everything if answer is None else answer)
            channels[rank].report_progress()
        if seed % 2:
            ports[rank].close()
        return answers

    expected = [sum(bit for bit in (1, 2, 4) if any(own & bit for own in each)) for each in values]
    with ThreadPoolExecutor(size) as pool:
        for answers in pool.map(play, range(size)):
            assert answers == expected[: len(answers)] and (seed % 2 or len(answers) == len(expected))
    assert all(channel.parting is None for channel in channels)


def test_usual_answers_send_nothing():
    ports, channels = job(5)
    for channel in channels:  # One after another, so none can have waited for the others.
        assert [channel.all_reduce("flags", 1, max, 30, is_usual=True) for _ in range(100)] == [None] * 100
    assert sum(port.sent for port in ports) == 0


def test_the_watchdog_finds_ranks_that_have_skipped_different_calls():
    _, channels = job(6)
    for rank, channel in enumerate(channels):
        for topic in ["a step", "an evaluation" if rank == 5 else "a step", *["a step"] * (rank % 2)]:
            channel.all_reduce(topic, 1, max, 30, is_usual=True)
    for channel in channels:
        channel.report_progress()
    for channel in channels:
        with pytest.raises(RanksParted, match=r"parted ways.*an evaluation"):
            channel.all_reduce("a barrier", 1, max, 30)
