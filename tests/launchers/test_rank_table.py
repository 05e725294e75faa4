import json

import pytest

from samestep import detect
from samestep.launchers.placement import LaunchError


def table(**changes):
    def server(name, *seats):
        return {"server_id": name, "device": [{"device_id": d, "rank_id": r} for d, r in seats]}

    servers = [server("10.0.0.2", ("4", "2"), ("6", "3"), ("7", "4")), server("10.0.0.1", (0, 0), (1, 1))]
    return {"version": "1.0", "server_count": "2", "server_list": servers, "status": "completed", **changes}


def detect_with(path, **variables):
    return detect({"RANK_TABLE_FILE": str(path), "RANK_ID": "3", "RANK_SIZE": "5", **variables})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "hccl.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_rank_finds_its_seat(path, encoding):
    path.write_text(json.dumps(table(), indent=1), encoding=encoding, newline="\r\n")
    placement = detect_with(path)
    assert (placement.launcher, placement.rank, placement.world_size) == ("ascend", 3, 5)
    assert (placement.local_rank, placement.local_world_size, placement.device_index) == (1, 3, 6)
    assert placement.master_addr == "10.0.0.1"
    assert placement.master_port == detect_with(path, RANK_ID="0").master_port
    assert detect_with(path, DEVICE_ID="2").device_index == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "Expecting value"),
        ("[" * 100_000, "recursion"),
        ("[]", "server_list"),
        (json.dumps(table(server_list=[])), "server_list"),
        (json.dumps(table(server_count="3")), "server_count"),
        (json.dumps(table(status="initializing")), "initializing"),
        (json.dumps(table()).replace('"server_id"', '"id"'), "server_id"),
        (json.dumps(table()).replace('"rank_id": "4"', '"rank_id": "3"'), "3 appears twice"),
        (json.dumps(table()).replace('"rank_id": "4"', '"rank_id": "9"'), "4 is missing"),
        (json.dumps(table()).replace('"rank_id": "4"', '"rank_id": "four"'), "rank_id must be"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_malformed_table_is_named(path, text, cause):
    if text is not None:
        path.write_text(text)
    with pytest.raises(LaunchError, match=rf"hccl\.json.*{cause}"):
        detect_with(path)


@pytest.mark.parametrize(("name", "value"), [("RANK_ID", "5"), ("RANK_ID", ""), ("RANK_SIZE", "8")])
def test_a_variable_that_contradicts_the_table_is_named(path, name, value):
    path.write_text(json.dumps(table()))
    with pytest.raises(LaunchError, match=name):
        detect_with(path, **{name: value})
