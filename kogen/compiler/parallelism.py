"""The options that spread a model over ranks."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral

from kogen.errors import RequestError, ScheduleError
from kogen.ir.schedule import Ranks
from kogen.target.loading import DEFAULT_TARGET, load_target
from kogen.target.schema import Target

GPU_COUNTS = (1, 2, 4, 8)
LONGEST_LINK_US = 1000
_WORD_BYTES = 4


def link_latency_ns(target: Target) -> float:
    return target.link.latency_ns or load_target(DEFAULT_TARGET).link.latency_ns or 0.0


@dataclass(frozen=True)
class Parallelism:
    """`tp` and `shared_gpu` are the keywords of `kogen.load`.

    With `emulated_link_us`, one of the `tp` GPUs runs alone. It computes nonsense, and is for timing.
    """

    tp: int = 1
    shared_gpu: bool = False
    emulated_link_us: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.tp, bool) or not isinstance(self.tp, Integral) or self.tp not in GPU_COUNTS:
            raise ScheduleError(f"tp is the number of GPUs, and must be 1, 2, 4 or 8, not {self.tp!r}")
        if not isinstance(self.shared_gpu, bool):
            raise RequestError(f"shared_gpu must be True or False, not {self.shared_gpu!r}")
        if self.shared_gpu and self.tp == 1:
            raise RequestError("a shared GPU plays several; give --tp 2, 4 or 8 with it")
        if self.emulated_link_us is None:
            return
        if self.tp == 1 or self.shared_gpu:
            raise RequestError("an emulated link stands for absent GPUs; give --tp above 1, and no --shared-gpu")
        if not 0 <= self.emulated_link_us <= LONGEST_LINK_US:
            raise RequestError(f"an emulated link takes from 0 to {LONGEST_LINK_US} us, not {self.emulated_link_us}")

    @property
    def gpus(self) -> int:
        """That it runs on."""
        return 1 if self.shared_gpu or self.emulated_link_us is not None else int(self.tp)

    def hosted(self, model_lanes: int) -> int:
        """The ranks on each GPU. A model's lanes are its ranks."""
        if model_lanes > 1 and model_lanes % self.tp:
            raise ScheduleError(
                f"the model's {model_lanes} lanes cannot be sharded evenly over {self.tp} GPUs; lower tp"
            )
        count = model_lanes if model_lanes > 1 else int(self.tp)
        return count if self.shared_gpu else count // int(self.tp)

    def ranks(self, model_lanes: int, target: Target) -> Ranks:
        count, hosted, link = model_lanes if model_lanes > 1 else int(self.tp), self.hosted(model_lanes), target.link
        if count == hosted:
            return Ranks(count, hosted, target.latency.exchange_ns * (count > 1))
        peers = self.tp - 1 if link.topology == "switch" else 1  # A mesh has a link for each, a switch one for all.
        word_ns = _WORD_BYTES * hosted**2 * int(peers) / link.bytes_per_s * 1e9
        if self.emulated_link_us is not None:
            return Ranks(count, hosted, 1e3 * self.emulated_link_us, emulated=True, word_ns=word_ns)
        if link.peers is not None and link.peers < self.tp - 1:
            raise ScheduleError(f"tp is {self.tp}, but a {target.name} has links to {link.peers} peers; lower tp")
        return Ranks(count, hosted, link_latency_ns(target), word_ns=word_ns)

    @property
    def labels(self) -> list[str]:
        """For the name of a build folder."""
        shared = ["shared"] if self.shared_gpu else []
        emulated = [] if self.emulated_link_us is None else ["emulated"]
        return [f"tp{self.tp}", *shared, *emulated] if self.tp > 1 else []

    @property
    def caveat(self) -> str:
        """For a figure that was measured this way."""
        if self.emulated_link_us is not None:
            link = f"a link of {self.emulated_link_us:g} us at the descriptor's rate"
            return f"emulated: one GPU of {self.tp}, {link}; no real link was measured"
        if self.shared_gpu:
            return f"shared: one GPU played {self.tp}; no real link was measured"
        return f"on {self.tp} GPUs; bytes and rates are those of each" if self.tp > 1 else ""

    @property
    def flags(self) -> list[str]:
        emulated = [] if self.emulated_link_us is None else ["--emulate-link", f"{self.emulated_link_us:g}"]
        shared = ["--shared-gpu"] if self.shared_gpu else []
        return ["--tp", str(self.tp), *shared, *emulated] if self.tp > 1 else []


ONE_GPU = Parallelism()
