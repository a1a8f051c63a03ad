"""ucr against another runner, round by round."""

from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from math import comb
from statistics import median

from .cases import Setup
from .runners import BASELINE, LIMITS, UCR

Times = dict[str, dict[int, float]]
"""Seconds per message, by runner and round."""


@cache
def interval_rank(count: int) -> int:
    """The highest rank among `count` rounds that lies above the median at most once in 40 times."""
    ways = accumulate(comb(count, below) for below in range(count))
    return sum(way * 40 <= 2**count for way in ways)


@dataclass(frozen=True)
class Ratio:
    peer: str
    rounds: list[float]
    of_speed: bool
    """Speeds are better above 1, times below."""

    @property
    def median(self) -> float:
        return median(self.rounds)

    def interval(self) -> tuple[float, float] | None:
        """Where the median of endless rounds lies, with 95% confidence and whatever their
        distribution. Fewer than six rounds give none."""
        ordered, rank = sorted(self.rounds), interval_rank(len(self.rounds))
        return (ordered[rank - 1], ordered[-rank]) if rank else None

    def is_in_doubt(self, bound: float) -> bool:
        interval = self.interval()
        return interval is None or interval[0] <= bound < interval[1]

    def is_within(self, bound: float) -> bool:
        return self.median >= bound if self.of_speed else self.median <= bound


def against(other: str, times: Times, of_speed: bool = False) -> Ratio | None:
    """Pairs the rounds in which both ran."""
    own, theirs = times.get(UCR, {}), times.get(other, {})
    pairs = [(own[turn], theirs[turn]) for turn in theirs if turn in own]
    rounds = [their / our if of_speed else our / their for our, their in pairs]
    return Ratio(other, rounds, of_speed) if rounds else None


def peers_in(times: Times) -> list[str]:
    return [name for name in times if name not in (UCR, BASELINE, LIMITS)]


def lacks_peer(times: Times, peers: list[str]) -> bool:
    """Whether some peer, which may be the fastest, has no round together with ucr."""
    return not all(against(peer, times) for peer in peers)


def against_fastest(setup: Setup, times: Times) -> Ratio | None:
    """The fastest peer is the one against which ucr's median ratio is worst."""
    of_speed = setup.test == "bw"
    ratios = filter(None, (against(peer, times, of_speed) for peer in peers_in(times)))
    worst = min if of_speed else max
    return worst(ratios, key=lambda ratio: ratio.median, default=None)
