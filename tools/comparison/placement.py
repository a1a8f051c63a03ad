"""Whether the two CPUs share a cache just now. Under a hypervisor that changes from run to run."""

from typing import Literal

from .runners import Command, Machine, best_times

Placement = Literal["near", "far"]

# A cache line takes 20 to 60 ns between cores that share a cache, and over 100 ns between others.
FAR_FROM_SECONDS = 85e-9


def observe(machine: Machine) -> Placement:
    command: Command = [machine.workspace.output / "limits", "hop", 0, *machine.cpus, 8]
    return "near" if best_times(command)[8] < FAR_FROM_SECONDS else "far"
