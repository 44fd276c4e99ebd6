"""The recorder, on a model of torch's streams, pools and cache of cuBLAS workspaces."""

import contextlib
import threading
import warnings
from unittest import mock

import pytest
import torch

from structdrop_fast._kernels.gpu.recorder import Recorder, WaitsForDevice


class Graph:
    def __init__(self):
        self.pool = None
        self.workspace_pools = []

    def replay(self):
        """Memory from elsewhere is freed when the cache is cleared, or when another graph's pool ends."""
        assert self.workspace_pools == [self.pool]


class Cuda:
    """torch hands out 32 streams in turn. Here there is one, so that all users meet on it."""

    def __init__(self):
        self.cached = []  # the pool of the stream's workspace, if it has one; None is the ordinary allocator
        self.capturing = None

    def matmul(self):
        if not self.cached:
            self.cached.append(self.capturing and self.capturing.pool)
        if self.capturing:
            self.capturing.workspace_pools += self.cached

    @contextlib.contextmanager
    def graph(self, graph, pool, *_):
        self.capturing, graph.pool = graph, pool
        try:
            yield
        finally:
            self.capturing = None

    def capture_elsewhere(self):
        graph = Graph()
        with self.graph(graph, object()):
            self.matmul()
        return graph.replay


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    module = mock.MagicMock(CUDAGraph=Graph, graph=cuda.graph, graph_pool_handle=object)
    monkeypatch.setattr(torch, "cuda", module)
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", cuda.cached.clear, raising=False)
    return cuda


def recorder():
    return Recorder(torch.device("cpu"))


@pytest.mark.parametrize("earlier", [Cuda.matmul, Cuda.capture_elsewhere])
def test_each_graph_has_the_workspace_in_its_own_pool(cuda, earlier):
    earlier(cuda)
    first, second = recorder(), recorder()
    replays = [owner.record(cuda.matmul)[0] for owner in (first, second, first)]
    for replay in replays:
        replay()


def test_a_later_graph_of_the_user_does_not_get_our_workspace(cuda):
    recorder().record(cuda.matmul)
    cuda.capture_elsewhere()()


def test_a_failed_capture_leaves_no_workspace_behind(cuda):
    def work():
        cuda.matmul()
        if cuda.capturing:
            raise RuntimeError("not capturable")

    with pytest.raises(RuntimeError, match="not capturable"):
        recorder().record(work)
    assert cuda.cached == []


def test_only_a_wait_of_the_capturing_thread_refuses_a_graph(cuda):
    def item():
        warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def in_another_thread():
        if not cuda.capturing:
            thread = threading.Thread(target=lambda: (item(), warnings.warn("its own warning", stacklevel=1)))
            thread.start()
            thread.join()
        cuda.matmul()

    with pytest.warns(UserWarning, match="its own") as caught:
        recorder().record(in_another_thread)
    assert len(caught) == 1
    with pytest.raises(WaitsForDevice):
        recorder().record(item)
