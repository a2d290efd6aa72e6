"""Exits, signals and leaks. Each runs in a process of its own, under a time-out."""

import pytest
from support import run_python, run_script

SLOW_CLOSE = """
        asked, left, closing = (threading.Event() for _ in range(3))
        class Connection:
            def __del__(self, sleep=time.sleep):
                closing.set()
                while True:
                    sleep(0.0001)
        def read(index):
            if index:
                connection = Connection()
                asked.set()
                left.wait()
                raise {error}
            return index
        for _ in reading_ahead(map(read, range(2)), device):
            asked.wait()
            break
        left.set()
        closing.wait()
"""
ENDINGS = {
    "live iterator": """
        batch = [torch.ones(4 * MIB), torch.ones(3)]
        batches = iter(reading_ahead(itertools.repeat(batch), device))
        next(batches)
    """,
    "live workers": """
        batches = iter(Prefetcher(worker_loader([torch.ones(MIB)] * 99, 2), device))
        next(batches)
    """,
    "stalled persistent worker": """
        class Stalls(torch.utils.data.IterableDataset):
            def __iter__(self):
                yield 1
                time.sleep(3600)
        batches = iter(Prefetcher(worker_loader(Stalls(), persistent_workers=True), device))
        next(batches)
    """,
    "blocked source": """
        def source():
            yield torch.ones(1)
            threading.Event().wait()
        batches = iter(reading_ahead(source(), device))
        next(batches)
    """,
    "source that ends while a local closes slowly": SLOW_CLOSE.format(error="StopIteration"),
    "unseen error whose local closes slowly": SLOW_CLOSE.format(error="ValueError"),
    "unseen error whose argument closes slowly": SLOW_CLOSE.format(error="ValueError(connection)"),
    "unread handle": "handle = start_copy(np.ones(32 * MIB), device)",
    "daemon thread that copies": """
        class Slow:
            def to(self, device):
                started.set()
                time.sleep(0.001)
        def copy_for_ever(batch):
            kept = []  # PyTorch itself aborts if a daemon thread frees a tensor during exit.
            while True:
                kept.append(start_copy(batch, device).get())
        started = threading.Event()
        for batch in ([np.ones(3), Slow()], np.ones(MIB // 4)):
            threading.Thread(target=copy_for_ever, args=[batch], daemon=True).start()
        started.wait()
    """,
    "copy in a later exit handler": """
        import atexit
        start_copy(np.ones(MIB), device).get()
        atexit._run_exitfuncs()
        handle = start_copy(np.ones(MIB), device)
        eventually(handle.ready)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_exit_is_quiet(device, ending):
    assert run_script(ENDINGS[ending], device).stderr == ""


INTERRUPT = """
        import pytest
        def interrupted(wait):
            # A background job inherits an ignored SIGINT.
            signal.signal(signal.SIGINT, signal.default_int_handler)
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
            pytest.raises(KeyboardInterrupt, wait)
"""


def test_ctrl_c_interrupts_next_and_loses_nothing(device):
    script = """
        release = threading.Event()
        def source():
            release.wait()
            yield torch.ones(1)
        batches = iter(reading_ahead(source(), device))
        interrupted(lambda: next(batches))
        release.set()
        assert len(list(batches)) == 1
    """
    assert run_script(INTERRUPT + script, device).stderr == ""


def test_a_storm_of_signals_loses_and_repeats_nothing(device):
    script = """
        armed = False
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        for options in ({}, {'depth': 2}, {'background': True}):
            source, got, interrupts = list(torch.arange(20_000)), [], 0
            batches = iter(Prefetcher(source, device, **options))
            signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
            while len(got) < len(source):
                try:
                    armed = True
                    got.extend(batches)
                    armed = False
                    break
                except KeyboardInterrupt:
                    interrupts += 1
            signal.setitimer(signal.ITIMER_REAL, 0)
            assert interrupts > 10
            assert torch.stack(got).tolist() == list(range(20_000))
    """
    run_script(script, device)


@pytest.mark.gpu
def test_ctrl_c_interrupts_get_and_loses_nothing():
    script = """
        source = torch.ones(MIB, device="cuda")
        start_copy(source, "cpu").get()
        stalled = stall(milliseconds=3000)
        handle = start_copy(source, "cpu")
        interrupted(handle.get)
        assert not stalled.query()
        assert handle.get().eq(1).all()
    """
    run_script(INTERRUPT + script)


def test_one_allowed_cpu_is_enough(device):
    script = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        from mtc_loader import _C
        handle = start_copy(np.arange(4 * MIB), device)
        eventually(handle.ready)
        assert _C.threads() == 1
        assert_arrives([torch.rand(MIB)], device, "worker")
    """
    run_script(script, device)


def test_a_dead_worker_is_an_error_and_later_copies_work(device):
    script = """
        import pytest
        class Dying:
            def __len__(self):
                return 9
            def __getitem__(self, index):
                if index == 3:
                    delivered.wait()
                    os._exit(0)
                return torch.tensor(index)
        delivered = torch.multiprocessing.Event()
        batches = iter(Prefetcher(worker_loader(Dying()), device))
        assert [next(batches).item() for _ in range(3)] == [0, 1, 2]
        delivered.set()
        pytest.raises(RuntimeError, next, batches).match("exited unexpectedly")
        assert_arrives([torch.ones(3)], device, "worker")
    """
    run_script(script, device)


def test_a_killed_trainer_leaves_no_worker_and_no_segment():
    script = """
        import psutil
        # Under this strategy a stock worker's segments have names, which can outlive it.
        torch.multiprocessing.set_sharing_strategy("file_system")
        ours, theirs = torch.multiprocessing.Pipe()
        if os.fork() == 0:
            batches = iter(Prefetcher(DataLoader([torch.ones(MIB)] * 99, num_workers=2), "cpu"))
            # One from each: a worker that starts after its parent's death never notices it.
            next(batches), next(batches)
            family = [psutil.Process(), *psutil.Process().children()]
            paths = {area.path for each in family for area in each.memory_maps()}
            theirs.send(([each.pid for each in family[1:]], paths))
            os.kill(os.getpid(), signal.SIGKILL)
        workers, paths = ours.recv()
        os.wait()
        def gone(pid):
            try:
                return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True
        eventually(lambda: all(map(gone, workers)), seconds=60)
        assert len(workers) == 2
        assert any(path.startswith("/memfd:") for path in paths)
        assert not any(path.startswith("/dev/shm/torch") for path in paths)
    """
    run_script(script)


def test_200_early_breaks_return_to_the_baseline(device):
    script = """
        import psutil
        gc.disable()
        process = psutil.Process()
        batches = [[torch.ones(MIB // 2), torch.ones(3)]] * 50
        def breaks(count):
            for index in range(count):
                for _ in Prefetcher(worker_loader(batches) if index % 4 == 0 else batches, device):
                    break
        def usage():
            gpu = torch.cuda.memory_allocated() if device != "cpu" else 0
            return threading.active_count(), len(process.children()), process.num_fds(), gpu
        breaks(20)
        eventually(lambda: threading.active_count() == 1)
        baseline, resident = usage(), process.memory_info().rss
        breaks(200)
        eventually(lambda: all(now <= then for now, then in zip(usage(), baseline)))
        assert process.memory_info().rss < resident + 100 * MIB
    """
    run_script(script, device)


def test_only_a_large_batch_starts_the_engines_thread(device):
    script = """
        from mtc_loader.bench.workloads import meta
        batches = [meta(0)] * 20
        torch.ones(MIB, device=device).sum().item()  # PyTorch and the driver start their threads.
        threads = len(native_thread_names())
        assert len(list(Prefetcher(batches, device))) == 20
        assert len(native_thread_names()) <= threads + (device != "cpu")  # The reserve has one.
        start_copy(np.ones(4 * MIB), device).get()
        eventually(lambda: "mtc_engine" in native_thread_names())
    """
    run_script(script, device)


@pytest.mark.gpu
def test_memory_levels_off_over_5000_batches_in_40_epochs():
    script = """
        data = torch.rand(2 * MIB)
        sizes = torch.randint(2 * MIB, (125,), generator=torch.manual_seed(0)).tolist()
        prefetcher = Prefetcher([[data[:size], data[: size % 999]] for size in sizes], device)
        levels = []
        for _ in range(40):
            for batch in prefetcher:
                batch[0].sum().item()
            levels.append((prefetcher.stats().staging_bytes, torch.cuda.memory_reserved()))
        assert levels[-1][0] == levels[0][0]
        assert levels[-1][1] <= levels[9][1] + 40 * MIB, levels
    """
    run_script(script, "cuda:0")


@pytest.mark.gpu
def test_out_of_memory_arrives_in_its_place_with_its_path():
    script = """
        import pytest
        huge = {"huge": torch.ones(1).expand(2**37)}
        batches = iter(Prefetcher([torch.ones(3)] * 3 + [huge, torch.ones(2)], device))
        assert len(list(itertools.islice(batches, 3))) == 3
        pytest.raises(torch.OutOfMemoryError, next, batches).match('batch."huge"')
        assert len(next(batches)) == 2
        handle = start_copy(huge, device)
        pytest.raises(torch.OutOfMemoryError, handle.get)
        pytest.raises(torch.OutOfMemoryError, handle.ready)
        assert_arrives([torch.rand(MIB)], device, "start_copy")
    """
    run_script(script, "cuda:0")


def test_the_soak_command_finds_no_mismatch(device):
    done = run_python("-m", "mtc_loader", "soak", "--batches", 2000, "--device", device)
    assert "2000 batches, 0 mismatches" in done.stdout
