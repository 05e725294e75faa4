"""The exchange's routes, followed on symbols at sizes that no test can start."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from samestep.step.exchange.routes import Routes
from samestep.step.tree import halves, moves


def bracketed(node):
    start, stop = node
    return start if stop - start == 1 else tuple(map(bracketed, halves(node)))


def test_the_tree_is_pinned():
    assert bracketed((0, 7)) == (((0, 1), (2, 3)), ((4, 5), 6))
    assert bracketed((0, 6)) == (((0, 1), 2), ((3, 4), 5))


def local_sums(routes, rank):
    slots = {}
    for number, move in zip(routes.held(rank), moves(routes.root, routes.held(rank)), strict=True):
        slots[move.slot] = number if move.fresh else (slots[move.slot], number)
        for top in range(move.slot, move.slot - move.carries, -1):
            slots[top - 1] = slots[top - 1], slots.pop(top)
    return dict(zip(routes.nodes(rank), slots.values(), strict=True))


def follow(hosts, micro_batches, owners):
    """Checks each owner's sum. Returns the gradient messages inside hosts and across them, per owner."""
    routes = Routes(hosts, micro_batches)
    ranks = [rank for host in hosts for rank in host]
    host_of = {rank: index for index, host in enumerate(hosts) for rank in host}
    start = {rank: local_sums(routes, rank) for rank in ranks}
    messages = set()
    for owner in owners:
        held = {rank: dict(sums) for rank, sums in start.items()}
        counts = []
        for leg, crosses in ((routes.inside, False), (routes.across, True)):
            hops = {rank: leg(rank, owner) for rank in ranks}
            mail = {
                (rank, peer, node): held[rank].pop(node) for rank in ranks for node, peer in hops[rank].sends
            }
            assert all((host_of[a] != host_of[b]) == crosses for a, b, _ in mail)
            counts.append(len(mail))
            for rank, hop in hops.items():
                held[rank] |= {node: mail.pop((peer, rank, node)) for node, peer in hop.receives}
                for left, right in hop.sums:
                    held[rank][left[0], right[1]] = held[rank].pop(left), held[rank].pop(right)
            assert not mail
        assert {rank: sums for rank, sums in held.items() if sums} == {
            owner: {routes.root: bracketed(routes.root)}
        }
        messages.add(tuple(counts))
    return messages


@given(st.lists(st.integers(0, 3), min_size=1, max_size=12), st.integers(0, 30))
def test_any_placement_sums_in_tree_order(placement, spare):
    hosts = [[rank for rank, at in enumerate(placement) if at == host] for host in dict.fromkeys(placement)]
    follow(hosts, len(placement) + spare, range(len(placement)))


def hosts_of_8(size):
    return [list(range(first, first + 8)) for first in range(0, size, 8)]


@pytest.mark.parametrize("size", [16, 256, 4096])
def test_bytes_are_an_all_reduces_and_few_cross_hosts(size):
    ((inside, across),) = follow(hosts_of_8(size), 2 * size, [0, 13, size - 1])
    assert inside + across == size - 1
    assert across == size // 8 - 1


def test_sizes_that_do_not_divide_cost_a_small_factor():
    ((inside, across),) = follow(hosts_of_8(3000), 4096, [0])
    assert inside + across < 1.5 * 3000
    assert across < 4 * 375


def test_a_ranks_messages_grow_in_line_with_the_job():
    def messages(size):
        routes = Routes(hosts_of_8(size), size)
        hops = [leg(9, owner) for owner in range(size) for leg in (routes.inside, routes.across)]
        return sum(len(hop.sends) + len(hop.receives) for hop in hops)

    assert messages(4096) <= 2 * 4096
    assert messages(4096) < 17 * messages(256)
