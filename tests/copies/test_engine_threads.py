"""The engine's threads in a process with limits of its own. Each runs in a fresh process."""

import os

import pytest
from support import run_script

needs_two_cpus = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")


@pytest.mark.parametrize("spare", [0, 1, 3])
def test_a_process_that_runs_out_of_threads_copies_with_those_it_gets(device, spare):
    script = f"""
        import psutil, resource
        torch.set_num_threads(1)
        batch = [np.arange(2 * MIB), np.arange(3)]
        expected = [torch.from_numpy(array).to(device) for array in batch]
        assert all(map(torch.equal, start_copy(batch[1:], device).get(), expected[1:]))
        alone = os.getuid() == 0
        if alone:
            os.setuid(100_000 + os.getpid())  # The limit spares root, and counts by user.
        limit = psutil.Process().num_threads() + {spare}
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
        for background in (True, False) * 5:
            got = start_copy(batch, device, use_background_thread=background).get()
            assert all(map(torch.equal, got, expected))
        if alone:
            eventually(lambda: native_thread_names().count("mtc_engine") == {spare})
    """
    run_script(script, device, MTC_LOADER_THREADS="12")


def test_the_engine_starts_as_many_threads_as_it_is_told_and_no_others():
    script = """
        torch.set_num_threads(1)
        before = len(native_thread_names())
        for _ in range(20):
            start_copy(np.ones(4 * MIB), device).get()
        eventually(lambda: native_thread_names().count("mtc_engine") == 5)
        assert len(native_thread_names()) == before + 5
    """
    run_script(script, MTC_LOADER_THREADS="5")


ENGINE_CPUS = """
        from mtc_loader import _C
        own = os.sched_getaffinity(0)
        assert start_copy(np.ones(4 * MIB), device).get().sum() == 4 * MIB
        def engine_cpus():
            tasks = Path("/proc/self/task").iterdir()
            ours = [task for task in tasks if (task / "comm").read_text() == "mtc_engine\\n"]
            return [os.sched_getaffinity(int(task.name)) for task in ours]
        assert os.sched_getaffinity(0) == own
"""


@needs_two_cpus
def test_staging_uses_all_cpus_when_openmp_has_bound_the_caller():
    unbound = int(run_script("from mtc_loader import _C; print(_C.threads())").stdout)
    script = f"""{ENGINE_CPUS}
        assert len(own) == 1
        assert _C.threads() == {unbound}
        eventually(lambda: engine_cpus() == [{os.sched_getaffinity(0)}] * {unbound})
    """
    run_script(script, OMP_PROC_BIND="true", OMP_PLACES="threads")


@needs_two_cpus
@pytest.mark.parametrize("binding", ["false", "true"])
def test_staging_keeps_to_the_cpus_that_the_user_chose(binding):
    chosen = {max(os.sched_getaffinity(0))}
    script = f"""
        start_copy(np.ones(1), device).get()
        os.sched_setaffinity(0, {chosen}){ENGINE_CPUS}
        eventually(lambda: engine_cpus() == [{chosen}] * _C.threads())
    """
    run_script(script, OMP_PROC_BIND=binding)


@pytest.mark.parametrize("first", ["[torch.rand(4 * MIB)]", "loader"])
def test_the_child_of_a_process_with_threads_gathers_on_its_calling_thread(first):
    script = f"""
        table = torch.utils.data.TensorDataset(torch.arange(8000), torch.rand(8000, 4))
        loader = torch.utils.data.DataLoader(table, 2000)
        list(Prefetcher({first}, device))
        if (child := os.fork()) == 0:
            list(Prefetcher(loader, device))
            os._exit(len(native_thread_names()) - 1)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 0
    """
    run_script(script, MTC_LOADER_THREADS="2")
