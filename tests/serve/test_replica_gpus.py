"""Each replica gets GPUs of its own, even where Ray cannot count them, as on AMD with no SMI library."""

import importlib.util
import os
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from checkpoints import copy_with
from tokenizer_files import add_tokenizer

from benchmarks.serving.client import started
from kogen import DeviceError
from kogen.runtime import cards, cuda
from kogen.serve import cluster
from kogen.target.card import Card

MI300X = Card("AMD Instinct MI300X", "gfx942", 304, 65536, None, 4 << 20, 192 << 30)
CUDA, HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


@pytest.fixture
def environment(monkeypatch):
    """Of a machine with three MI300X."""
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(cuda, "find_card", lambda: None)
    monkeypatch.setattr(cards, "_find_amd_card", lambda: MI300X)
    monkeypatch.setattr(cluster, "cards_from", lambda first: [replace(first, ordinal=n) for n in range(3)])
    return os.environ


def start(monkeypatch, device="auto", address=None):
    """The device of the replicas, and the GPUs that Ray is told of."""
    told = {}
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=lambda _, **given: told.update(given), shutdown=int))
    node = SimpleNamespace(Node=SimpleNamespace(start_api_server=None))
    monkeypatch.setitem(sys.modules, "ray._private.node", node)
    with cluster.ray_cluster(address, device, None) as chosen:
        return chosen, told.get("num_gpus")


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({}, "0,1,2"),
        ({HIP: "4, 5, 7"}, "4,5,7"),
        ({CUDA: "4,5,7"}, "4,5,7"),
        ({HIP: "4,5,7", CUDA: ""}, "4,5,7"),
        ({"ROCR_VISIBLE_DEVICES": "4,5,7"}, "0,1,2"),  # HIP numbers those that are left from 0.
    ],
    ids=str,
)
def test_a_new_cluster_is_told_of_the_gpus_that_kogen_finds(environment, monkeypatch, given, shown):
    environment.update(given)
    assert start(monkeypatch) == ("hip", 3) and environment[HIP] == environment[CUDA] == shown


def test_the_simulator_and_a_running_cluster_take_no_gpu_of_this_machine(environment, monkeypatch):
    assert start(monkeypatch, "sim") == ("sim", 0) and start(monkeypatch, address="127.0.0.1:6379") == ("auto", None)
    assert HIP not in environment


@pytest.mark.parametrize(
    ("left_by_ray", "gpus", "own"),
    [
        ({CUDA: "1"}, [1], "1"),
        ({CUDA: "2,3"}, [2, 3], "2,3"),
        ({CUDA: "5", HIP: "4,5,7"}, ["5"], "5"),
        ({CUDA: "1", HIP: "4,5,7"}, [1], "5"),
        ({CUDA: "0", HIP: "4"}, [0], "4"),
        ({HIP: "2"}, [2], "2"),
    ],
    ids=str,
)
def test_a_replica_sees_only_its_own_gpus(environment, left_by_ray, gpus, own):
    environment.update(left_by_ray)
    cluster.keep_replica_to(gpus, "auto")
    assert environment[HIP] == own and len(environment[CUDA].split(",")) == len(gpus)


def test_replicas_that_ray_gave_no_gpu_do_not_share_the_first(environment):
    with pytest.raises(DeviceError, match=r"Ray counts no GPU.*MI300X.*ray start --num-gpus"):
        cluster.keep_replica_to([], "auto")
    cluster.keep_replica_to([], "sim")
    assert HIP not in environment


# Every Python process of the cluster runs this. A replica notes what it sees, and then loads into the simulator.
MADE_UP_CARDS = """
import os, sys
if "kogen" in sys.orig_argv or any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from dataclasses import replace
    from kogen.runtime import cards
    from kogen.serve import cluster, local
    from kogen.target.card import Card

    card = Card("AMD Instinct MI300X", "gfx942", 304, 65536, None, 4 << 20, 192 << 30)
    cards._find_amd_card, cards.cuda.find_card, cluster.cards_from = lambda: card, lambda: None, lambda _: [card] * 2
    load = local.LocalBackend.load

    def note_and_load(spec, options, *rest):
        with open(os.environ["SEEN"], "a") as seen:
            print(options.device, os.environ["HIP_VISIBLE_DEVICES"], file=seen)
        return load(spec, replace(options, device="sim"), *rest)

    local.LocalBackend.load = note_and_load
"""


@pytest.mark.full
@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")
def test_two_replicas_on_ray_open_two_gpus(tiny, tmp_path, monkeypatch):
    folder = add_tokenizer(copy_with(tiny("llama"), tmp_path / "m"))
    (tmp_path / "sitecustomize.py").write_text(MADE_UP_CARDS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    monkeypatch.setenv(HIP, "4,6")
    with started("kogen", "serve", str(folder), "--port=0", "--replicas=2"):
        assert sorted((tmp_path / "seen").read_text().splitlines()) == ["hip 4", "hip 6"]
