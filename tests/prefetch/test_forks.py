"""Forks beside a prefetcher. Each test runs in a process of its own, under a time-out."""

import pytest
from support import run_script


def test_a_forked_child_copies_on_the_cpu_and_collects_what_it_inherited(device):
    script = """
        import pytest
        source = np.arange(4 * MIB)
        garbage = [start_copy(source, device).get()]
        garbage.append(garbage)
        batches = iter(reading_ahead(itertools.repeat(source), "cpu"))
        next(batches)
        handle = start_copy(source, device)
        del garbage
        if os.fork() == 0:
            pytest.raises(RuntimeError, handle.get).match("fork")
            pytest.raises(RuntimeError, next, batches).match("fork")
            del handle, batches
            gc.collect()
            assert (start_copy(source, "cpu").get().numpy() == source).all()
            assert len(list(Prefetcher([source] * 3, "cpu"))) == 3
            os._exit(0)
        assert os.wait()[1] == 0
        assert_same(handle.get(), by_to(source, device))
    """
    run_script(script, device)


HOLDERS = {
    "torch": "torch.randn(2_000_000)",
    "numpy": "np.random.rand(1_000_000)",
    "torch.Generator": "torch.randn(2_000_000, generator=generator)",
    "numpy.Generator": "rng.random(2_000_000)",
}
DRAWING = """
        generator, rng = torch.Generator(), np.random.default_rng(0)
        class Noise:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                return torch.rand(1, generator=generator) + rng.random()
        loader = DataLoader(Noise(), num_workers=1, timeout=20)
"""


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_fork_by_either_thread_leaves_no_generator_locked(holder):
    script = f"""
        def forking():
            while True:
                yield from loader
        for _ in zip(range(25), reading_ahead(forking(), device)):
            for _ in range(3):
                {HOLDERS[holder]}
        def drawing():
            while True:
                yield len([{HOLDERS[holder]} for _ in range(3)])
        for _ in zip(range(15), reading_ahead(drawing(), device)):
            time.sleep(0.005)
            assert len(list(loader)) == 1
    """
    run_script(DRAWING + script)


@pytest.mark.parametrize("holder", ["torch", "numpy"])
def test_a_global_generator_is_safe_in_a_fork_that_cannot_wait(holder):
    script = f"""
        import mtc_loader._prefetch.ahead.forks as forks
        forks.MAX_WAIT_SECONDS = 0
        def drawing():
            while not done.is_set():
                {HOLDERS[holder]}
            yield 1
        done = threading.Event()
        batches = reading_ahead(drawing(), device)
        consumer = threading.Thread(target=list, args=[batches], daemon=True)
        consumer.start()
        eventually(readers)
        for _ in range(10):
            assert len(list(loader)) == 1
        done.set()
        consumer.join()
    """
    run_script(DRAWING + script)


@pytest.mark.gpu
def test_another_librarys_hook_in_the_child_does_not_collect_inherited_outputs():
    script = """
        os.register_at_fork(after_in_child=lambda: [[] for _ in range(100_000)])
        start_copy(np.ones(MIB), device).get()
        gc.collect()
        garbage = [start_copy(np.ones(MIB), device).get()]
        garbage.append(garbage)
        del garbage
        if os.fork() == 0:
            os._exit(0 if gc.isenabled() else 1)
        assert (os.wait()[1], gc.isenabled()) == (0, True)
    """
    run_script(script, "cuda:0")


def test_the_collector_is_on_again_after_forks_on_two_threads_at_once():
    script = """
        from mtc_loader._devices import _keep_garbage_from_children
        def meet():
            if threading.current_thread() is other:
                began.set()
                ended.wait()
        def fork():
            if (child := os.fork()) == 0:
                os._exit(0 if gc.isenabled() else 1)
            statuses.append(os.waitpid(child, 0)[1])
        began, ended, statuses = threading.Event(), threading.Event(), []
        other = threading.Thread(target=fork)
        os.register_at_fork(before=meet)
        _keep_garbage_from_children()
        other.start()
        began.wait()
        fork()
        ended.set()
        other.join()
        assert (statuses, gc.isenabled()) == ([0, 0], True)
    """
    run_script(script)
