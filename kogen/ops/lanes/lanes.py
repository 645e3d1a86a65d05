"""Models that are several slim copies of one program, each with its own residual stream and weights."""

from __future__ import annotations

from kogen.ir.graph import MAX_LANES, Message, Node, ordered
from kogen.ops.core.recording import Recording, recording
from kogen.ops.core.tensor import Parameter, Tensor, make, names_of, natural, node_of, plain, positive, refuse
from kogen.ops.lanes.op import AllReduce, LaneConcat


class Lanes:
    """Says that `count` lanes each run the whole of `forward`. They meet only in the methods of this object.

    A GPU holds one lane or several. The logits must be the same in all of them.
    """

    def __init__(self, count: int) -> None:
        self.count = positive(count, "the number of lanes")
        if not 2 <= self.count <= MAX_LANES:
            refuse(f"a model has from 2 to {MAX_LANES} lanes, not {count}")
        record = _recording()
        if record.model_lanes not in (1, self.count):
            refuse(f"the model already has {record.model_lanes} lanes, so it cannot have {count}")
        record.model_lanes = self.count

    def own(self, weight: Parameter) -> Parameter:
        """The lane's slice of a tensor whose first axis is the lanes. All lanes share any other weight."""
        return Parameter(*names_of(plain(weight, "own")), model_lanes=self.count)

    def sum(self, x: Tensor) -> Tensor:
        """`x` summed over all lanes, in their order.

        `x` may be of an earlier layer, for the same token. It is sent there and awaited here, which hides the link.
        """
        return self._sum(x, own=True)

    def sum_of_others(self, x: Tensor, delay: int = 0) -> Tensor:
        """As `sum`, without the lane's own `x`.

        With a `delay`, it sums the `x` that the same call had so many layers earlier, and is zero in the first layers.
        All layers then have the same operators, so they can share their code.
        """
        if not natural(delay, "delay"):
            return self._sum(x, own=False)
        record, source = _recording(), _vector(x)
        if not (now := len(record.regions)) or record.last:
            refuse("a sum with a delay belongs inside kg.layers")
        call, port = len(record.delayed[now]), record.ports[now].setdefault(source, len(record.ports[now]))
        record.delayed[now].append(source)
        if now <= delay:
            return self._receive(Message(port, int(delay), False, source, optional=True, absent=True))
        earlier = record.delayed[now - delay][call : call + 1]
        if [node.width for node in earlier] != [source.width]:
            refuse(f"layer {now - delay - 1} has no such sum with a delay, of {source.width} elements")
        total = self._sum(Tensor(earlier[0]), own=False, optional=True)
        if not total.node.message or total.node.message.delay != delay:
            refuse("a sum with a delay takes a tensor that depends on its layer's input")
        return total

    def concat(self, x: Tensor) -> Tensor:
        """Every lane's `x`, end to end. It may feed element-wise work and `kg.linear`, or be the logits."""
        source = _vector(x)
        return make(LaneConcat(), (source,), self.count * source.width)

    def _sum(self, x: Tensor, own: bool, optional: bool = False) -> Tensor:
        record, source = _recording(), _vector(x)
        under, now = set(ordered([source])), len(record.regions)
        then = next((index for index, region in enumerate(record.regions) if region.residual in under), now)
        owned = source.op.with_owner(source)  # Only the owner of an element can send it.
        if then == now:
            source = owned
        elif owned is not source or source not in record.regions[then].nodes or source is record.regions[then].result:
            refuse(
                f"a tensor of layer {then - 1} can be summed later only if that layer computes and uses it, and it is "
                "not the layer's input, its result or a bare kg.attention"
            )
        port = record.ports[then].setdefault(source, len(record.ports[then]))
        return self._receive(Message(port, now - then, own, source, optional))

    def _receive(self, message: Message) -> Tensor:
        record, inputs = _recording(), () if message.delay else (message.source,)
        total = make(AllReduce(), inputs, message.source.width, message=message)
        record.sums[total.node] = len(record.regions)
        return total


def _recording() -> Recording:
    return recording.get(None) or refuse("kg.Lanes belongs inside the model's forward")


def _vector(x: Tensor) -> Node:
    node = node_of(x, "an operator of kg.Lanes")
    if node.heads or not node.width:
        refuse(f"lanes exchange one vector a token, not {node.shape}")
    return node
