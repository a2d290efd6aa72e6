"""Where a prefetcher's time goes."""

from dataclasses import dataclass

_MIB = 1024 * 1024
_NEGLIGIBLE_WAIT = 0.05
_PERSISTENT = "persistent_workers=True"


@dataclass
class PrefetchStats:
    """Totals over the batches that a prefetcher has delivered. Printed, it names the bottleneck.

    Attributes:
        batches: How many batches were delivered.
        worker_batches: How many of them were uploaded from the block that a worker had packed.
        bytes: The bytes of the packed and the large tensors.
        packed_tensors: Tensors of up to 256 KiB, which shared a copy.
        large_tensors: Larger ones, which had their own.
        own_to_leaves: Objects that were moved by a call of their own `.to()`.
        staging_bytes: The size of the process's pool of pinned memory.
        slot_bytes: The shared memory through which the workers send their batches.
        pinned_slot_bytes: The part of that which is pinned.
        source_seconds: The time spent waiting for the source.
        staging_seconds: The time spent taking batches apart and copying them to pinned memory.
        wait_seconds: The time that your loop spent in `iter()` and `next()`.
        consumer_seconds: The time between one `next()` and the following, and the time for which
            `next()` waited for the GPU to catch up.
        state_seconds: The time spent asking the source for its state, and copying that.
        plain_routes: One sentence for each type or loader that took a slower route, with the cure.
        gil_seconds: The time that our thread spent in Python, outside the source's own code. A
            step that is bound by its kernel launches loses that time to the GIL.
        stream_wait_seconds: The time that your stream waited for uploads of 1 MiB or more, after
            `next()` had returned. An upload in your own stream is not counted.
        start_seconds: The part of `wait_seconds` that each loop spent before its first batch and
            after its last.
        early_batches: How many of the `worker_batches` were uploaded before they were asked for.
        read_plan: One sentence on how the latest loop reads the source.
        untried_options: The options that could make that loop faster, such as "depth=2".
        deferred_images: How many images our kernels made.
        decoded_images: How many files they decoded.

    Example:
        batches = Prefetcher(loader, "cuda")
        for batch in batches:
            train_step(batch)
        print(batches.stats())
    """

    batches: int = 0
    worker_batches: int = 0
    bytes: int = 0
    packed_tensors: int = 0
    large_tensors: int = 0
    own_to_leaves: int = 0
    staging_bytes: int = 0
    slot_bytes: int = 0
    pinned_slot_bytes: int = 0
    source_seconds: float = 0.0
    staging_seconds: float = 0.0
    wait_seconds: float = 0.0
    consumer_seconds: float = 0.0
    state_seconds: float = 0.0
    plain_routes: tuple[str, ...] = ()
    gil_seconds: float = 0.0
    stream_wait_seconds: float = 0.0
    start_seconds: float = 0.0
    early_batches: int = 0
    read_plan: str = ""
    untried_options: tuple[str, ...] = ()
    deferred_images: int = 0
    decoded_images: int = 0

    def __str__(self) -> str:
        if self.batches == 0:
            return "No batch has been delivered yet."
        ms = 1000 / self.batches
        pinned = (self.staging_bytes + self.pinned_slot_bytes) / _MIB
        state = f"its state {self.state_seconds * ms:.2f} ms, " if self.state_seconds else ""
        summary = (
            f"{self.batches} batches, {self.bytes / _MIB:.1f} MiB: {self.packed_tensors} packed "
            f"tensors, {self.large_tensors} large, {self.own_to_leaves} by their own .to(). "
            f"Pinned memory: {pinned:.0f} MiB.\n"
            f"Per batch: source {self.source_seconds * ms:.2f} ms, {state}staging "
            f"{self.staging_seconds * ms:.2f} ms, consumer waiting "
            f"{self.wait_seconds * ms:.2f} ms ({self.start_seconds * ms:.2f} between epochs), "
            f"its stream waiting "
            f"{self.stream_wait_seconds * ms:.2f} ms, our thread in Python "
            f"{self.gil_seconds * ms:.2f} ms."
        )
        if self.deferred_images:
            summary += (
                f"\nOur kernels made {self.deferred_images} images, and decoded "
                f"{self.decoded_images} files."
            )
        return "\n".join(
            filter(None, [summary, self.read_plan, *self.plain_routes, self._verdict()])
        )

    def _verdict(self) -> str:
        lost = self.wait_seconds + self.stream_wait_seconds + self.gil_seconds
        share = min(lost / max(self.wait_seconds + self.consumer_seconds, 1e-12), 1)
        if share < _NEGLIGIBLE_WAIT:
            return "The bottleneck is your step, not the data: there is nothing to tune here."
        cause, cure = self._bottleneck()
        return f"The bottleneck is {cause} (up to {share:.0%} of the time is lost): try {cure}."

    def _bottleneck(self) -> tuple[str, str]:
        """Returns the name of the bottleneck, and the cure."""
        steady_wait = self.wait_seconds - self.start_seconds
        most = max(self.start_seconds, steady_wait, self.stream_wait_seconds, self.gil_seconds)
        ahead = next((x for x in self.untried_options if x != _PERSISTENT), None)
        reading_ahead = f"{ahead}, which reads the source ahead of your loop, or " if ahead else ""
        if self.state_seconds > max(self.source_seconds, self.staging_seconds):
            return "tracking the source's state", "a smaller state or track_state=False"
        if self.start_seconds == most:
            persistent = f"{_PERSISTENT}, or " if _PERSISTENT in self.untried_options else ""
            return "the start of each epoch", f"{persistent}longer epochs or a quicker first batch"
        if self.stream_wait_seconds == most:
            return "the upload", f"{reading_ahead or 'a larger depth, or '}smaller dtypes"
        if self.gil_seconds == most:
            return "the GIL", "fewer and plainer objects in a batch, or a larger batch"
        if self.source_seconds >= self.staging_seconds:
            return "the source", f"{reading_ahead}more DataLoader workers or cheaper preprocessing"
        if self.own_to_leaves > self.packed_tensors + self.large_tensors:
            return "leaves that move themselves", "register_container() or plain tensors"
        return "staging", f"{reading_ahead}DataLoader workers, smaller dtypes or more CPUs"
