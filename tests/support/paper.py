"""Goodput in Table 1 of the Decoupled DiLoCo paper (arXiv 2604.21428), and the simulator's for the same cells."""

import dataclasses
import functools

from diloco_cli.plan.planner import Planner
from diloco_cli.plan.scenarios import with_simulated_islands
from diloco_cli.simulate.membership_level import MembershipSimulation
from support.specs import make_spec

CHIPS = 150_000, 300_000, 600_000, 1_200_000, 2_400_000
PUBLISHED = {  # by islands, and whether they are elastic
    (1, False): (72, 57, 38, 27, 18),
    (1, True): (88, 80, 69, 58, 40),
    (2, True): (94, 88, 80, 70, 54),
    (4, True): (96, 93, 89, 82, 73),
    (8, True): (98, 96, 94, 88, 80),
    (16, True): (99, 98, 96, 93, 86),
}


@functools.cache
def scenario(chips, islands, elastic, hours):
    spec = make_spec("+experiment=paper_goodput")
    spec = spec.with_values("simulate", chips=chips, islands=islands, elastic=elastic, hours=hours)
    return Planner(with_simulated_islands(spec)).scenario()


def row(islands, elastic, hours, **constants):
    scenarios = (dataclasses.replace(scenario(chips, islands, elastic, hours), **constants) for chips in CHIPS)
    return [100 * MembershipSimulation.of(each).run().goodput for each in scenarios]


def errors(key, simulated):
    return [abs(ours - theirs) for ours, theirs in zip(simulated, PUBLISHED[key], strict=True)]
