"""Which GPU is used, when CUDA is started, and how ranks share the CPUs."""

import pickle

import pytest
import torch
from support import run_script

from mtc_loader import Prefetcher
from mtc_loader._ranks import local_ranks

GPU_0_HAS_NO_CONTEXT = "assert not torch._C._cuda_hasPrimaryContext(0)"


@pytest.mark.gpu
def test_making_a_prefetcher_leaves_a_launcher_free_to_fork():
    script = """
        import pickle
        made = [Prefetcher([torch.ones(1)], name) for name in (None, "cuda", "cuda:0", 0)]
        pickle.loads(pickle.dumps(made))
        assert not torch.cuda.is_initialized()
        if os.fork() == 0:
            os._exit(0 if all(batch.is_cuda for each in made for batch in each) else 1)
        assert os.wait()[1] == 0
    """
    run_script(script)


@pytest.mark.two_gpus
@pytest.mark.parametrize("name", [None, "cuda"])
def test_the_gpu_is_the_one_that_is_current_as_the_loop_begins(name):
    prefetcher = pickle.loads(pickle.dumps(Prefetcher([torch.ones(1)], name)))
    for index in (1, 0):
        with torch.cuda.device(index):
            assert [batch.device.index for batch in prefetcher] == [index]


@pytest.mark.two_gpus
@pytest.mark.parametrize("has_side_stream", [False, True])
def test_reading_ahead_for_gpu_1_gives_gpu_0_no_context(has_side_stream):
    script = f"""
        if {has_side_stream}:
            with torch.cuda.device(1):
                torch.cuda.set_stream(torch.cuda.Stream())
        list(Prefetcher(iter([torch.ones(1)]), "cuda:1", depth=2))
        {GPU_0_HAS_NO_CONTEXT}
    """
    run_script(script)


@pytest.mark.two_gpus
def test_a_pool_that_was_made_on_another_gpu_gets_the_outputs():
    pool = torch.cuda.MemPool()
    batches = iter(Prefetcher([torch.ones(1 << 22)] * 2, "cuda:1"))
    next(batches)
    with torch.cuda.use_mem_pool(pool, 1):
        address = next(batches).data_ptr()
    segments = [x for x in torch.cuda.memory_snapshot() if x["segment_pool_id"] == pool.id]
    assert any(0 <= address - x["address"] < x["total_size"] for x in segments)


@pytest.mark.parametrize(
    ("variables", "gpus", "ranks"),
    [
        ({}, 8, 1),
        ({"LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "16"}, 8, 4),
        ({"LOCAL_WORLD_SIZE": "1", "WORLD_SIZE": "16"}, 8, 1),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "3"}, 8, 3),
        ({"MPI_LOCALNRANKS": "2"}, 0, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3"}, 1, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "WORLD_SIZE": "16"}, 8, 8),
        ({"WORLD_SIZE": "2"}, 8, 2),
        ({"WORLD_SIZE": "2"}, 0, 2),
        ({"WORLD_SIZE": "many"}, 8, 1),
    ],
)
def test_each_launcher_tells_how_many_ranks_share_the_machine(monkeypatch, variables, gpus, ranks):
    monkeypatch.setattr("os.environ", variables)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    assert local_ranks() == ranks


def test_ranks_that_were_spawned_with_no_variable_share_the_cpus(tmp_path):
    script = f"""
        from mtc_loader._cli.info import describe
        def rank(index):
            torch.distributed.init_process_group("gloo", "file://{tmp_path}/store", None, 2, index)
            assert describe()["threads"] == "1"
            torch.distributed.barrier()
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        torch.multiprocessing.start_processes(rank, (), 2, start_method="fork")
    """
    run_script(script, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
