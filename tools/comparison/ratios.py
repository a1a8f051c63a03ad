"""ucr against another runner, round by round."""

from dataclasses import dataclass
from statistics import median

from .cases import Setup
from .rounds import Times
from .runners import BASELINE, LIMITS, UCR


@dataclass(frozen=True)
class Ratio:
    peer: str
    rounds: list[float]
    of_speed: bool
    """Speeds are better above 1, times below."""

    @property
    def median(self) -> float:
        return median(self.rounds)

    def reaches(self, target: float) -> bool:
        return self.median >= target if self.of_speed else self.median <= target


def against(other: str, times: Times, of_speed: bool = False) -> Ratio | None:
    """Pairs the rounds in which both ran."""
    own, theirs = times.get(UCR, {}), times.get(other, {})
    pairs = [(own[turn], theirs[turn]) for turn in theirs if turn in own]
    rounds = [their / our if of_speed else our / their for our, their in pairs]
    return Ratio(other, rounds, of_speed) if rounds else None


def against_fastest(setup: Setup, times: Times) -> Ratio | None:
    """The fastest peer is the one against which ucr's median ratio is worst."""
    of_speed = setup.test == "bw"
    peers = (name for name in times if name not in (UCR, BASELINE, LIMITS))
    ratios = filter(None, (against(peer, times, of_speed) for peer in peers))
    worst = min if of_speed else max
    return worst(ratios, key=lambda ratio: ratio.median, default=None)
