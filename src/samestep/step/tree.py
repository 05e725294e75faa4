"""The one order in which micro-batch gradients are summed. It is part of the checkpoint format.

A node `(start, stop)` is the sum of those micro-batches: its first half plus its second half, the first
taking the odd one. Whoever computes a node gets the same bits.
"""

from collections.abc import Iterable
from typing import NamedTuple

Node = tuple[int, int]
# The slots at the top of the stack that must be on the device. Those below only wait.
AT_HAND = 2


def halves(node: Node) -> tuple[Node, Node]:
    start, stop = node
    middle = (start + stop + 1) // 2
    return (start, middle), (middle, stop)


def subtrees(node: Node, held: range) -> list[Node]:
    """The largest nodes below `node` that these micro-batches fill, in order."""
    start, stop = node
    if held.stop <= start or stop <= held.start:
        return []
    if held.start <= start and stop <= held.stop:
        return [node]
    return [found for half in halves(node) for found in subtrees(half, held)]


def filled(node: Node, nodes: Iterable[Node]) -> list[Node]:
    """As `subtrees`, for nodes that may overlap and leave gaps."""
    inside = [each for each in nodes if node[0] <= each[0] and each[1] <= node[1]]
    if not inside or node in inside:
        return [node] if inside else []
    found = [each for half in halves(node) for each in filled(half, inside)]
    return [node] if tuple(found) == halves(node) else found


def merges(root: Node, nodes: Iterable[Node]) -> list[tuple[Node, Node]]:
    """The additions, in order, that turn a run of nodes into the largest that they fill."""
    stack: list[Node] = []
    return [pair for node in sorted(nodes) for pair in _push(root, stack, node)]


class Move(NamedTuple):
    """Where one micro-batch's gradient goes, in a stack of slots that holds the partial sums."""

    slot: int
    # It starts the slot's sum, where otherwise it adds to it.
    fresh: bool
    # The times that the top slot is then complete, and is added to the one below.
    carries: int


def moves(root: Node, held: range) -> list[Move]:
    """One move for each held micro-batch. Afterwards slot `i` holds `subtrees(root, held)[i]`."""
    stack: list[Node] = []
    found = []
    for number in held:
        depth = len(stack)
        added = len(_push(root, stack, (number, number + 1)))
        found.append(Move(depth - 1, False, added - 1) if added else Move(depth, True, 0))
    return found


def parked_after(made: Iterable[Move], parked: int = 0) -> int:
    """How many slots are parked. One leaves when its place is needed, and returns to be added to."""
    for slot, _, carries in made:
        parked = min(max(parked, slot + 1 - AT_HAND), slot - carries)
    return parked


def _push(root: Node, stack: list[Node], node: Node) -> list[tuple[Node, Node]]:
    pairs = []
    while stack and _are_siblings(root, stack[-1], node):
        pairs.append((stack[-1], node))
        node = stack.pop()[0], node[1]
    stack.append(node)
    return pairs


def _are_siblings(root: Node, left: Node, right: Node) -> bool:
    parent = left[0], right[1]
    return halves(parent) == (left, right) and subtrees(root, range(*parent)) == [parent]
