"""`MonteCarlo.predict` on two gloo ranks, over loopback. The cases are in predict_ranks.py."""

import json
import os
import subprocess
import sys

import predict_ranks
import pytest


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    commands = [[sys.executable, predict_ranks.__file__, str(rank), str(folder)] for rank in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=180) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("case", predict_ranks.CASES)
def test_two_ranks(failures, case):
    for rank, found in enumerate(failures):
        assert found[case] is None, f"on rank {rank}: {found[case]}"
