"""ucr against its fastest peer, round by round."""

from dataclasses import dataclass
from statistics import median

from .cases import Setup
from .rounds import Times
from .runners import LIMITS, UCR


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


def against_fastest(setup: Setup, times: Times) -> Ratio | None:
    """The fastest peer is the one against which ucr's median ratio is worst."""
    own, of_speed = times.get(UCR, {}), setup.test == "bw"
    ratios = []
    for peer, theirs in times.items():
        pairs = [(own[turn], theirs[turn]) for turn in theirs if turn in own]
        if pairs and peer not in (UCR, LIMITS):
            rounds = [other / ours if of_speed else ours / other for ours, other in pairs]
            ratios.append(Ratio(peer, rounds, of_speed))
    worst = min if of_speed else max
    return worst(ratios, key=lambda ratio: ratio.median, default=None)
