"""Batches are right, and memory is bounded, whichever allocator the program has chosen."""

import shutil
import subprocess
import textwrap

import pytest
from support import ROOT, run_script

pytestmark = pytest.mark.gpu

ENVIRONMENTS = {
    "native": {},
    "expandable": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
    "cudaMallocAsync": {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"},
    "uncached": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
}
# A first launch and a first allocation can wait for the whole GPU, which would hide a fault.
WARM_UP = """
import contextlib
torch.cuda.synchronize()
scope = {scope}
stall(milliseconds=1)
torch.ones(3, device=device).clone().sum().item()
"""


@pytest.fixture(scope="module")
def pluggable(tmp_path_factory):
    if shutil.which("c++") is None:
        pytest.skip("needs a C++ compiler, to build an allocator")
    library = tmp_path_factory.mktemp("allocator") / "allocator.so"
    source = ROOT / "tests" / "copies" / "stream_ordered_allocator.cpp"
    subprocess.run(["c++", "-std=c++17", "-shared", "-fPIC", source, "-o", library], check=True)
    return (
        f"plugged = torch.cuda.memory.CUDAPluggableAllocator('{library}', 'take', 'give_back')\n"
        "torch.cuda.memory.change_current_allocator(plugged)\n"
    )


@pytest.fixture(params=[*ENVIRONMENTS, "pluggable", "use_mem_pool"])
def run(request):
    """Runs a script under one allocator. Its `scope()` is `use_mem_pool` for the last."""
    head = request.getfixturevalue("pluggable") if request.param == "pluggable" else ""
    scope = "contextlib.nullcontext"
    if request.param == "use_mem_pool":
        head, scope = "pool = torch.cuda.MemPool()\n", "lambda: torch.cuda.use_mem_pool(pool)"
    head += WARM_UP.format(scope=scope)
    environment = ENVIRONMENTS.get(request.param, {})
    return lambda script: run_script(head + textwrap.dedent(script), "cuda:0", **environment)


def test_small_batches_are_right_as_the_steps_stream_turns_idle_and_busy_and_changes(run):
    run("""
        table = torch.utils.data.TensorDataset(torch.arange(40.0 * 999))
        seen, side = torch.empty(40, 999, device=device), torch.cuda.Stream()
        batches = iter(Prefetcher(torch.utils.data.DataLoader(table, 999), device))
        for index, into in enumerate(seen):
            with scope() if index % 2 else contextlib.nullcontext():
                with torch.cuda.stream(side if index % 5 == 4 else None):
                    (batch,) = next(batches)
                    if index % 8 > 5:
                        stall(milliseconds=20)
                    into.copy_(batch)
            if index % 8 < 6:
                torch.cuda.synchronize()
        torch.cuda.synchronize()
        assert torch.equal(seen.cpu().flatten(), table.tensors[0])
    """)


def test_no_upload_overwrites_a_batch_that_a_queued_step_reads(run):
    run("""
        def batch(k):
            return [torch.full((size,), float(k)) for size in (64, 64, MIB // 16, MIB // 2)]

        def by_handle(source, device, **options):
            return (start_copy(each, device, **options).get() for each in source)

        for feed, independent in itertools.product((Prefetcher, by_handle), (False, True)):
            for lap in range(2):
                source = [batch(k + 8 * lap) for k in range(8)]
                seen = [[torch.empty_like(t, device=device) for t in each] for each in source]
                batches = iter(feed(source, device, independent_outputs=independent))
                for into in seen:
                    with scope():
                        received = next(batches)
                        stall(milliseconds=20)
                        torch._foreach_copy_(into, received)
                        del received
                assert_same(by_to(seen, "cpu"), source)
    """)


def test_neighbouring_buffers_are_filled_without_harm_to_others(run):
    run("""
        import random
        random.seed(0)
        kept, choices = [], [0, 1, 511, 512, 513, 9000, MIB // 2, MIB]
        with scope():
            for round_ in range(60):
                sizes = [random.choice(choices) for _ in range(12)]
                batch = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
                results = start_copy(batch, device, pack_cpu_tensors=False).get()
                kept = random.sample([*kept, *zip(results, batch)], min(len(kept) + 6, 30))
                for result, source in [*kept, *zip(results, batch)]:
                    assert torch.equal(result.cpu(), source)
                assert_same(start_copy(results, "cpu").get(), batch)
    """)


def test_a_container_and_a_checkpoint_get_their_final_addresses(run):
    run("""
        import tempfile

        class Box:
            def __init__(self, tensor):
                self.tensor, self.address = tensor, tensor.data_ptr()

        register_container(Box, lambda box: ([box.tensor], None), lambda parts, _: Box(*parts))
        state = {"large": torch.rand(20 * MIB), "small": torch.rand(3)}
        with scope(), tempfile.NamedTemporaryFile() as file:
            box = start_copy(Box(state["small"]), device).get()
            assert box.address == box.tensor.data_ptr()
            for box in Prefetcher([Box(state["small"])] * 3, device):
                assert box.address == box.tensor.data_ptr()
            torch.save(state, file.name)
            stall()
            assert_same(by_to(load(file.name, device), "cpu"), state)
    """)


def test_a_loop_inside_a_memory_pool_stays_bounded():
    script = """
        source = (torch.full((8 * MIB,), float(k)) for k in range(40))
        pool, sums = torch.cuda.MemPool(), []
        with torch.cuda.use_mem_pool(pool):
            for batch in Prefetcher(source, device, depth=2):
                stall(milliseconds=10)
                sums.append(batch[:9].sum())
        assert torch.cuda.max_memory_reserved() <= (2 + 4.5) * batch.nbytes
        assert torch.stack(sums).tolist() == [9 * k for k in range(40)]
    """
    run_script(script, "cuda:0")


def test_a_second_get_is_ready_on_its_own_stream(run):
    run("""
        side, seen = torch.cuda.Stream(), torch.empty(MIB, device=device)
        for k, milliseconds in enumerate((1, 1, 300)):
            handle = start_copy(torch.full((MIB,), float(k)), device)
            eventually(handle.ready)
            stall(milliseconds=milliseconds)
            with scope():
                handle.get()
                with torch.cuda.stream(side):
                    seen.copy_(handle.get())
            torch.cuda.synchronize()
        assert seen.eq(2).all()
    """)


def test_outputs_move_only_while_some_thread_is_inside_a_pool():
    script = """
        def allocations():
            before = torch.cuda.memory_stats().get("allocation.all.allocated", 0)
            # An independent output would come from the idle stream's own pool, and never move.
            start_copy(torch.ones(3), device, independent_outputs=False).get()
            return torch.cuda.memory_stats()["allocation.all.allocated"] - before

        from concurrent.futures import ThreadPoolExecutor
        torch.cuda.init()
        pool = torch.cuda.MemPool()
        assert allocations() == 1
        with torch.cuda.use_mem_pool(pool), ThreadPoolExecutor(1) as other:
            assert other.submit(allocations).result() == 2
        assert allocations() == 1
    """
    run_script(script, "cuda:0")


@pytest.mark.parametrize("name", ["native", "expandable", "cudaMallocAsync"])
@pytest.mark.parametrize("independent", [False, True])
def test_a_graph_capture_and_the_prefetcher_both_survive(name, independent):
    script = f"""
        capturing, pulled = threading.Event(), threading.Event()

        def source():
            for k in range(8):
                if k == 2:
                    capturing.wait()
                if k == 4:
                    pulled.set()
                yield [torch.full((4**k * 300,), float(k)), torch.full((3,), k).pin_memory()]

        batches = iter(Prefetcher(source(), device, depth=4, independent_outputs={independent}))
        x = next(batches)[0] + 1
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x * 2
            capturing.set()
            pulled.wait()
            y += 1
        graph.replay()
        assert y.eq(3).all()
        assert [big.mean().round().item() for big, _ in batches] == list(range(1, 8))
    """
    warnings = run_script(script, "cuda:0", **ENVIRONMENTS[name]).stderr
    assert warnings.count("free of a captured allocation") <= 1  # That one is for `y`.
