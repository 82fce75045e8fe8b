"""Which links a mesh axis crosses, and what a collective over it costs."""

import math
from functools import cache
from typing import NamedTuple

from partitioning.plan import Plan
from partitioning.planner.hardware import Hardware
from partitioning.planner.program import Program
from partitioning.rules import mesh_shape

IN_SERVER = "within a server"
# Orders of magnitude, not fitted. They keep the search from plans of many tiny messages.
START_SECONDS = 10e-6
SERVER_HOP_SECONDS = 1e-6
NETWORK_HOP_SECONDS = 5e-6


class Link(NamedTuple):
    """The ring through one group of a mesh axis."""

    size: int
    reach: str
    ring_rate: float  # bytes a second
    pair_rate: float  # between the two neighbours that are furthest apart
    hops_seconds: float

    def gather(self, whole_bytes: float, messages: int = 1) -> float:
        """Seconds for an all-gather or a reduce-scatter. An all-reduce is one of each."""
        if self.size == 1:
            return 0.0
        latency = messages * (START_SECONDS + self.hops_seconds)
        return latency + whole_bytes * (1 - 1 / self.size) / self.ring_rate

    def send(self, size_bytes: float) -> float:
        return START_SECONDS + size_bytes / self.pair_rate if self.size > 1 else 0.0


def links_of(program: Program, plan: Plan, hardware: Hardware) -> dict[str, Link]:
    """By mesh axis."""
    links, stride, sizes = {}, 1, mesh_shape(plan)
    for axis in reversed(program.software.axis_order):
        links[axis] = link_of(hardware, sizes[axis], stride, plan.chips)
        stride *= sizes[axis]
    return links


@cache
def link_of(hardware: Hardware, size: int, stride: int, chips: int) -> Link:
    def members_within(domain: int) -> int:
        """Of the group that is cut most, where groups do not line up with servers or racks."""
        return size if chips <= domain else max(1, math.gcd(size * stride, domain) // stride)

    server = hardware.chips_per_server
    in_server, in_rack = members_within(server), members_within(server * hardware.servers_per_rack)
    one_link = hardware.server_bandwidth / (max(1, server - 1) if hardware.point_to_point else 1)
    reach, pair = IN_SERVER, one_link
    ring = min(hardware.server_bandwidth, one_link * (in_server - 1)) if in_server > 1 else math.inf
    across_racks = hardware.cluster_bandwidth or hardware.rack_bandwidth
    for inside, name, bandwidth in (
        (in_server, "within a rack", hardware.rack_bandwidth),
        (in_rack, "across racks", across_racks),
    ):
        if inside < size:  # each member that is inside brings its own port
            reach, pair, ring = name, min(pair, bandwidth), min(ring, inside * bandwidth)
    hops = (in_server - 1) * SERVER_HOP_SECONDS + (size / in_server - 1) * NETWORK_HOP_SECONDS
    reached = 1e9 * hardware.link_efficiency
    return Link(size, reach, ring * reached, pair * reached, hops)
