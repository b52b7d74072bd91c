"""Wrappers and pipelines on a real group of two processes."""

import datetime
import os
from copy import deepcopy

import pytest
import torch
from torch import distributed, nn
from torch.utils.flop_counter import FlopCounterMode

import modflow
from tests.helpers import SIZE, Net, Residual, edges


def make_model():
    torch.manual_seed(0)
    blocks = nn.Sequential(*(Residual() for _ in range(4)))
    members = {"blocks": blocks, "norm": nn.BatchNorm1d(4), "gain": nn.Parameter(torch.ones(4))}
    return Net(lambda m, x: m.norm(m.blocks(m.a(x) * m.gain)), "a", **members)


def check_trains_alike(wrapped, plain):
    x = torch.randn(SIZE)
    output = wrapped(x)
    torch.testing.assert_close(output, plain(x))
    output.sum().backward()
    assert all(weight.grad is not None for weight in wrapped.parameters())


def data_parallel(rank):
    wrapped = nn.parallel.DistributedDataParallel(make_model())
    expected = edges(modflow.layer_graph(make_model(), SIZE))
    if rank == 0:  # alone: no collective may be waiting for the other
        found = edges(modflow.layer_graph(wrapped, SIZE, mode="train"))
        assert {edge.replace("module.", "") for edge in found} == expected
    check_trains_alike(wrapped, make_model())


def fully_sharded(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # On the CPU, older torch shards only with these two methods, and has no backward pass.
    is_old = not hasattr(torch.cpu.Stream, "record_event")
    if is_old:
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
    model, mesh = make_model(), init_device_mesh("cpu", (2,))
    expected = modflow.layer_graph(model, SIZE)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    weights = list(model.parameters())
    for _ in range(2):
        assert not modflow.diff(modflow.layer_graph(model, SIZE), expected)
        assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
        with pytest.raises(modflow.TraceError):
            modflow.layer_graph(model, (2, 5))
        if is_old:
            with torch.no_grad():
                torch.testing.assert_close(model(x := torch.randn(SIZE)), make_model()(x))
            model.reshard()  # the backward pass would
        else:
            check_trains_alike(model, make_model())


def pipelined(rank, by="params"):
    from torch.distributed import pipelining

    model, x = make_model().eval(), torch.randn(4, 4)
    stages = modflow.layer_graph(model, SIZE).stages(2, by=by)
    points = {stage.split_point: pipelining.SplitPoint.BEGINNING for stage in stages[1:]}
    pipe = pipelining.pipeline(deepcopy(model), (x[:2],), split_spec=points)
    held = sum(weight.numel() for weight in pipe.get_stage_module(rank).parameters())
    assert held == stages[rank].params
    if by == "macs":
        with FlopCounterMode(display=False) as counter:
            deepcopy(pipe.get_stage_module(rank))(x[:2])
        assert counter.get_total_flops() == 2 * stages[rank].macs
    schedule = pipelining.ScheduleGPipe(pipe.build_stage(rank, torch.device("cpu")), 2)
    output = schedule.step(x) if rank == 0 else schedule.step()
    if rank == 1:
        torch.testing.assert_close(output, model(x))


def pipelined_by_macs(rank):
    pipelined(rank, "macs")


def work(rank, job, meeting_place):
    wait = datetime.timedelta(seconds=90)
    distributed.init_process_group("gloo", meeting_place, wait, world_size=2, rank=rank)
    job(rank)
    distributed.barrier()
    distributed.destroy_process_group()
    # torch still holds the group, so Gloo's threads live on, and one that frees a tensor while
    # Python shuts down aborts the process. Every check has passed, so skip the shutdown.
    os._exit(0)


@pytest.mark.skipif(not distributed.is_available(), reason="torch was built without distributed")
@pytest.mark.parametrize("job", [data_parallel, fully_sharded, pipelined, pipelined_by_macs])
def test_on_two_processes(job, tmp_path):
    torch.multiprocessing.spawn(work, (job, (tmp_path / "group").as_uri()), nprocs=2)
