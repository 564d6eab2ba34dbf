import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import python

NAMES = ["ddp forward", "ddp backward", "fsdp forward", "fsdp backward", "dtensor", "partial"]
NAMES += ["all_reduce", "async", "all_gather", "functional"]

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    with ThreadPoolExecutor(2) as pool:
        results = list(
            pool.map(lambda rank: python(Path(__file__).with_name("ranks.py"), rank, store), (0, 1))
        )
    assert [result.returncode for result in results] == [0, 0], [
        result.stderr for result in results
    ]
    return [json.loads(result.stdout.splitlines()[-1]) for result in results]


@pytest.mark.parametrize("name", NAMES)
def test_checking_changes_nothing_and_adds_no_collective(ranks, name):
    for rank in ranks:
        healthy, healthy_checked, faulty, faulty_checked = rank[name]
        assert healthy_checked == healthy
        assert faulty_checked | {"events": []} == faulty
        assert healthy["collectives"] > 0


@pytest.mark.parametrize("name", NAMES)
def test_one_rank_names_the_birth_and_the_other_the_collective(ranks, name):
    received, born = (rank[name][3]["events"] for rank in ranks)
    assert {(event["op"], event["rank"]) for event in born} == {("torch.Tensor.sqrt", 1)}, born
    assert born[0]["phase"] == ("backward" if "backward" in name else "forward")
    assert len(received) == 1, received
    assert received[0]["rank"] == 0
    assert "came from a collective" in received[0]["why"]


@pytest.mark.parametrize("run", [1, 2], ids=["forward", "backward"])
def test_guarded_ranks_skip_together(ranks, run):
    for rank in ranks:
        assert rank["guard"][run]["result"] == rank["guard"][0]["result"]
    (received,), (born,) = (rank["guard"][run]["events"] for rank in ranks)
    assert (born["op"], born["module"]) == ("torch.Tensor.sqrt", "module.2")
    assert "collective" in received["why"]
