"""Fuses all-reduces with their neighbours.

The plain fusion gives each a map of its own between two exchanges. That map can go where a projection need not wait
for the link, or where its only readers can poll the link themselves.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from kogen.ir.graph import Graph, Node, Region, ordered
from kogen.ir.op import Kind
from kogen.ir.scope import Cut, RegionClass

Tasks = list[list[Cut]]


def add_before_sending(graph: Graph) -> Graph:
    """The sum of two all-reduces becomes the all-reduce of a sum, as of a shared expert and the routed ones."""
    if not any(node.op.adds and all(source.message for source in node.inputs) for node in graph.nodes):
        return graph
    uses = Counter(source for node in graph.nodes for source in node.inputs)
    uses.update(node.message.source for node in graph.nodes if node.message and node.message.delay)
    joined: dict[Node, Node | None] = {}  # For each part, the sum that is sent through its port, if any is.

    def change(node: Node, copy: Node) -> Node:
        plain = (x.message and x.message.own and x.inputs and uses[x] == uses[x.inputs[0]] == 1 for x in node.inputs)
        if not (node.op.adds and all(plain)):
            return copy
        first, second = sorted(copy.inputs, key=lambda x: x.own_message.port)
        total = replace(copy, inputs=tuple(x.inputs[0] for x in copy.inputs))
        joined.update({first.inputs[0]: total, second.inputs[0]: None})
        return replace(first, inputs=(total,), message=replace(first.own_message, source=total))

    def with_sums(region: Region) -> Region:
        sent = ((port, joined.get(node, node)) for port, node in region.sent)
        return replace(region, sent=tuple((port, node) for port, node in sent if node))

    graph = graph.with_nodes(change)
    first, *layers, last = map(with_sums, graph.regions)
    return replace(graph, prologue=first, layers=tuple(layers), epilogue=last)


def fuse_all_reduces(tasks: Tasks, region: Region) -> Tasks:
    """Of a layer. Neither step changes a bit of any result."""
    return _finish_in_senders(_gather_from_links(tasks, region), region)


def gathered_sums(fused: Sequence[tuple[RegionClass, Tasks]]) -> set[Node]:
    """The all-reduces, of all regions, that other blocks read than those that own their elements."""
    found: set[Node] = set()
    for kind, tasks in fused:
        stored = {cut.node for cuts in tasks for cut in cuts}
        sources = (source for node in kind.region.nodes for source in node.op.stored_inputs(node))
        found.update(
            twin for source in sources if source.message and source not in stored for twin in kind.twins[source]
        )
    return found


def _gather_from_links(tasks: Tasks, region: Region) -> Tasks:
    """An all-reduce needs no task if the layer's last map only gathers its elements."""
    stored, users = {cut.node for cuts in tasks for cut in cuts}, region.users
    elsewhere = {node for cuts in tasks[:-1] for cut in cuts for node in _cone(cut.node, stored)}
    sent = {node for _, node in region.sent}

    def is_gathered(node: Node) -> bool:
        readers = users[node]
        polls = all(user.op.polls_links(user) and user not in elsewhere for user in readers)
        return (
            bool(node.message and not node.message.optional and readers)
            and polls
            and node not in sent
            and node.width <= region.result.width
        )

    return tasks if tasks[-1][0].products else [cuts for cuts in tasks if not is_gathered(cuts[0].node)]


def _finish_in_senders(tasks: Tasks, region: Region) -> Tasks:
    """A projection whose result is sent also does the map after it, if that waits for no message of this layer."""
    stored, sent = {cut.node for cuts in tasks for cut in cuts}, {node for _, node in region.sent}

    def joins(sender: Cut, cut: Cut) -> bool:
        if sender.node not in sent or not sender.products or cut.products or cut.node in sent:
            return False
        if sender.node.op.stored or cut.node.op.stored:
            return False
        cone = _cone(cut.node, stored)
        own = (node.message.delay if node.message else node.op.kind is Kind.POINTWISE for node in cone)
        readers = region.users[sender.node]
        others = {node for cuts in tasks for other in cuts if other is not cut for node in _cone(other.node, stored)}
        return all(own) and bool(readers) and all(node in cone and node not in others for node in readers)

    fused: Tasks = []
    for cuts in tasks:
        if fused and len(fused[-1]) == len(cuts) == 1 and joins(sender := fused[-1][0], cuts[0]):
            fused[-1] = [Cut(cuts[0].node, sender.products, sent=sender.node)]
        else:
            fused.append(cuts)
    return fused


def _cone(root: Node, stored: Collection[Node]) -> list[Node]:
    """The nodes that the task of `root` computes."""
    nodes = ordered([root], lambda node: node is not root and node in stored)
    return [node for node in nodes if node is root or node not in stored]
