"""The arithmetic that turns times into verdicts."""

import unittest
from dataclasses import dataclass
from functools import partial

from . import baseline, collectives, company, crowd, drop_in, tables
from .cases import BANDWIDTH, LATENCY, ROWS, Setup
from .placement import Placement
from .ratios import Ratio, against, against_fastest
from .rounds import Bench, Samples, no_results
from .runners import BASELINE, LIMITS, UCR, RunError, ucx_times

# The machine is four times slower in round 1, and MPICH failed in round 2.
TIMES = {
    UCR: {0: 1.0, 1: 4.0, 2: 1.0},
    "UCX": {0: 4.0, 1: 16.0, 2: 0.5},
    "MPICH": {0: 2.0, 1: 8.0},
    BASELINE: {0: 0.5, 1: 2.0, 2: 0.5},
    LIMITS: {0: 0.1, 1: 0.1, 2: 0.1},
}


def last_row(table: str) -> list[str]:
    return [cell.strip() for cell in table.splitlines()[-1].strip("|").split("|")]


@dataclass
class Scripted:
    name: str
    times: list[float]

    def supports(self, setup: Setup, size: int) -> bool:
        return True

    def run(self, setup: Setup, sizes: list[int], seconds: float) -> dict[int, float]:
        return {sizes[0]: self.times.pop(0)}


@dataclass
class ScriptedLibrary:
    name: str
    figures: collectives.Figures

    def run(self, plan: collectives.Plan, ranks: int) -> collectives.Figures:
        return self.figures

    def join(self, ranks: int) -> float:
        return self.figures["joining", 0]


class Collectives(unittest.TestCase):
    PLAN = collectives.Plan(["scan"], [8, 16], [2], 1)

    def cells(self, seen: list[Placement]) -> list[str]:
        times = {UCR: (1.0, 3.0), "Open MPI": (2.0, 6.0), "MPICH": (4.0, 2.0)}
        libraries: list[collectives.Library] = [
            ScriptedLibrary(name, {("scan", 8): small, ("scan", 16): large})
            for name, (small, large) in times.items()
        ]
        samples = collectives.measure(libraries, self.PLAN, 1, lambda: seen.pop(0))
        return last_row(collectives.table(samples.results["near"], self.PLAN, list(times)[1:]))[1:]

    def test_each_cell_has_its_own_fastest_mpi_and_is_bold_if_ucr_is_slower(self) -> None:
        self.assertEqual(self.cells(["near"] * 4), ["0.50x (0.50-0.50)", "**1.50x** (1.50-1.50)"])

    def test_libraries_run_again_after_the_cpus_have_moved(self) -> None:
        seen: list[Placement] = ["far", "far", "near", "near", "near", "near"]
        self.assertEqual(self.cells(seen)[1], "**1.50x** (1.50-1.50)")

    def test_a_cell_is_marked_if_an_mpi_ran_only_while_the_cpus_moved(self) -> None:
        seen: list[Placement] = ["near", "near", "near", "far", "near", "far", "near"]
        self.assertEqual(self.cells(seen)[1], "0.50x? (0.50-0.50)")

    def test_a_launch_that_leaves_a_cell_out_is_a_failure(self) -> None:
        library = ScriptedLibrary(UCR, {("scan", 8): 1.0})
        samples = collectives.measure([library], self.PLAN, 1, lambda: "near")
        self.assertEqual((samples.failures, samples.runs.total()), (1, 0))


class Crowd(unittest.TestCase):
    def test_tcp_is_a_reference_of_its_own_and_never_the_fastest_mpi(self) -> None:
        times = {UCR: 2e-3, crowd.ON_TCP: 1e-3, "Open MPI": 8e-3, "MPICH": 4e-3}
        libraries: list[collectives.Library] = [
            ScriptedLibrary(name, {("joining", 0): time}) for name, time in times.items()
        ]
        cells = last_row(crowd.table(libraries, [16], (1, 1), Samples()))
        self.assertEqual(
            cells[-3:], ["**2.00x (2.00x to 2.00x)**", "4.00 ms, MPICH", "0.50x (0.50x to 0.50x)"]
        )


class Ratios(unittest.TestCase):
    def test_rounds_are_paired_with_the_fastest_peer_and_never_a_reference(self) -> None:
        self.assertEqual(against_fastest(LATENCY, TIMES), Ratio("MPICH", [0.5, 0.5], False))
        self.assertEqual(against_fastest(BANDWIDTH, TIMES), Ratio("MPICH", [2, 2], True))
        self.assertIsNone(against_fastest(LATENCY, {UCR: {0: 1.0}}))

    def test_only_runs_that_stayed_in_one_placement_are_paired(self) -> None:
        # The cores move during ucr's second run, and the order of the runners turns each round.
        seen: list[Placement] = ["near", "near", "near", "near", "far", "far", "far"]
        ucr, ucx = Scripted(UCR, [1, 3, 4]), Scripted("UCX", [2, 2, 5])
        bench = Bench([ucr, ucx], 1, lambda: seen.pop(0))
        bench.measure([(LATENCY, 8)], 3)
        samples = bench.samples
        ratios = [against("UCX", samples.results[it][LATENCY, 8]) for it in samples.placements()]
        self.assertEqual(ratios, [Ratio("UCX", [0.5], False), Ratio("UCX", [0.8], False)])

    def test_a_ratio_is_marked_if_a_peer_ran_only_in_the_other_placement(self) -> None:
        for last, expected in (("near", ""), ("far", " ?")):
            seen = iter(["near", "near", "near", last])
            runners = [Scripted(UCR, [1]), Scripted("UCX", [2]), Scripted("MPICH", [4])]
            bench = Bench([*runners], 1, partial(next, seen))
            bench.measure([(LATENCY, 8)], 1)
            cell = tables.verdict(LATENCY, bench.samples.results["near"][LATENCY, 8])
            self.assertEqual(cell, "0.50x (0.50x to 0.50x)" + expected)

    def test_the_interval_has_the_ranks_of_the_sign_test(self) -> None:
        for count, ranks in ((5, None), (6, (1, 6)), (20, (6, 15)), (100, (40, 61))):
            rounds = [float(rank) for rank in range(count, 0, -1)]
            self.assertEqual(Ratio("UCX", rounds, False).interval(), ranks)

    def test_more_rounds_follow_until_a_ratio_is_clear_of_its_bound(self) -> None:
        for usual, odd in ((1.0, 1.1), (1.1, 1.0)):
            ucr, old = Scripted(UCR, [odd] + [usual] * 20), Scripted(BASELINE, [1] * 21)
            bench = Bench([ucr, old], 1, lambda: "near")
            bench.measure([(LATENCY, 8)], 3)
            bench.settle(partial(bench.in_doubt, {BASELINE: 1.05}, [(LATENCY, 8)]), 60)
            # The interval of nine rounds is the first that leaves the odd one out.
            self.assertEqual(bench.rounds[LATENCY, 8], 9)

    def test_more_rounds_follow_until_each_placement_has_enough(self) -> None:
        seen: list[Placement] = ["near" if look < 5 else "far" for look in range(25)]
        bench = Bench([Scripted(UCR, [1] * 9), Scripted("UCX", [2] * 9)], 1, lambda: seen.pop(0))
        bench.measure([(LATENCY, 8)], 3)
        bench.settle(partial(bench.short_of, 2, [(LATENCY, 8)]), 60)
        ratios = [against("UCX", results[LATENCY, 8]) for results in bench.samples.results.values()]
        self.assertEqual(ratios, [Ratio("UCX", [0.5, 0.5], False)] * 2)

    def test_speeds_are_within_a_bound_above_it_and_times_below(self) -> None:
        for of_speed in (True, False):
            ratio = Ratio("UCX", [1, 2, 9], of_speed)
            self.assertEqual([ratio.is_within(1.5), ratio.is_within(2.5)], [of_speed, not of_speed])

    def test_company_has_each_ratio_in_bold_that_is_beyond_its_bound(self) -> None:
        results = no_results()
        latency, rate = company.cases("held")
        for alone, ucx, bold in ((0.85, 1.3, 0), (0.8, 1.3, 2), (0.8, 1.2, 3)):
            results[latency] = {UCR: {0: 1.0}, company.ALONE: {0: alone}, "UCX": {0: ucx}}
            results[rate] = {UCR: {0: 1.0}, company.ALONE: {0: alone}}
            cells = last_row(company.table(results, ["held"]))
            self.assertEqual(sum(cell.startswith("**") for cell in cells), bold)

    def test_a_baseline_allows_a_twentieth_more_time_for_latency_and_rate_alike(self) -> None:
        for key in ("latency", "rate-8"):
            for time, cell in ((0.5, "0.50x (?)"), (1.04, "1.04x (?)"), (1.06, "**1.06x (?)**")):
                results = no_results()
                results[ROWS[key].setup, 8] = {UCR: {0: time}, BASELINE: {0: 1.0}}
                self.assertEqual(last_row(baseline.table(results, [key], "old"))[-1], cell)

    def test_a_run_counts_only_if_both_ranks_report_and_shared_memory_carried_it(self) -> None:
        lanes = "self=900 mm=30 cma=20 rc=0 ud=0 tcp=900"
        report = f"ucr: process 2 sent bytes: {lanes} and received: {lanes}\n"
        drop_in.verify_traffic(2 * report, 100)
        for errors, least_bytes in (("", 0), (report, 50), (2 * report, 101)):
            with self.assertRaises(RunError):
                drop_in.verify_traffic(errors, least_bytes)

    def test_ucx_perftest_is_read_from_its_more_precise_column(self) -> None:
        printed = "test,iterations\n8,9,1,1,0.091,1,1,1,11000000\n64,   9,1,1,8100.0,1,1,1,123\n"
        self.assertEqual(ucx_times(printed), {8: 1 / 11e6, 64: 0.0081})
