"""Random training programs, which write down all that they can see of their sources."""

import itertools
import random
import threading
import time

import numpy as np
import torch
from support import KIB, by_to, library, stall
from torch.utils import data

LENGTH = 12


class World:
    """What the sources and the steps of one run share."""

    def __init__(self, seed):
        self.plan = random.Random(seed)
        self.log = []
        self.generator = torch.Generator().manual_seed(seed)
        # Steps write to these three, and sources read them.
        self.table = torch.arange(LENGTH * 3.0).view(LENGTH, 3)
        self.batches = [self.item(index) for index in range(LENGTH // 2)]
        self.steps = 0
        self.faults = set(self.plan.sample(range(LENGTH), self.plan.choice([0, 0, 1, 2])))
        self.slow = self.plan.sample(range(LENGTH), 3)
        self.width = self.plan.choice([1, 40 * KIB])

    def item(self, index):
        return {"row": self.table[index].clone(), "index": torch.tensor(index)}

    def note(self, *event):
        self.log.append((*event, threading.get_ident(), torch.is_grad_enabled()))

    def draw(self):
        torchs = (torch.rand((), generator=each).item() for each in (None, self.generator))
        return [*torchs, random.random(), np.random.rand()]

    def sample(self, index):
        self.note("sample", index)
        if data.get_worker_info() and index in self.slow:
            time.sleep(0.01)  # Other workers overtake this one.
        if index in self.faults:
            raise KeyError(index)
        wide = torch.full((self.width,), index + self.steps / 100, dtype=torch.float64)
        return self.item(index) | {"noise": torch.tensor(self.draw()), "wide": wide}


class Indexed(data.Dataset):
    def __init__(self, world):
        self.world = world

    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        return self.world.sample(index)


class Stream(data.IterableDataset):
    """Each loop goes on where the last one stopped. Its workers have shards of uneven lengths."""

    def __init__(self, world):
        self.world, self.position = world, 0

    def __iter__(self):
        worker = data.get_worker_info()
        self.world.note("stream begins")
        try:
            for _ in range(LENGTH // (1 + 2 * worker.id if worker else 1)):
                self.position += 1
                yield self.world.sample(self.position % LENGTH)
                self.world.note("acknowledged", self.position)
        finally:
            self.world.note("stream ends")

    def state_dict(self):
        self.world.note("state asked for")
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Following(data.Sampler):
    """It draws as it goes, and follows the training."""

    def __init__(self, world):
        self.world = world

    def __len__(self):
        return LENGTH

    def __iter__(self):
        for _ in range(LENGTH):
            self.world.note("index", self.world.draw())
            yield (self.world.steps + int(torch.randint(LENGTH, ()))) % LENGTH


class Rewriting(data.DataLoader):
    def __iter__(self):
        for batch in super().__iter__():
            yield batch | {"row": batch["row"] + torch.rand(())}


def sampling(world):
    rows, own = range(LENGTH), world.plan.choice([None, world.generator])
    return world.plan.choice(
        [
            {},
            {"shuffle": True, "generator": own},
            {"sampler": data.RandomSampler(rows, True, 40, own)},
            {"sampler": data.RandomSampler(rows, False, 17, own)},
            {"sampler": data.WeightedRandomSampler([1.0] * LENGTH, 9, generator=own)},
            {"sampler": Following(world)},
        ]
    )


def loader(world, workers, cls=data.DataLoader, dataset=None):
    plan = world.plan
    if dataset is None:
        dataset = Indexed(world) if plan.random() < 0.7 else Stream(world)
    options = {} if isinstance(dataset, Stream) else sampling(world)
    if workers:
        options |= {"num_workers": plan.randint(1, 3), "persistent_workers": plan.random() < 0.5}
    size = plan.choice([1, 2, 5])
    return cls(dataset, size, drop_last=plan.random() < 0.3, **options)


def stateful_loader(world, workers):
    # Its own sampler cannot go on after an error, and counts on a sampler's own state.
    world.faults.clear()
    return loader(world, workers, library("torchdata.stateful_dataloader").StatefulDataLoader)


def nodes_loader(world, workers):
    world.faults.clear()  # It resumes by reading, and would meet them in iter().
    nodes = library("torchdata.nodes")
    return nodes.Loader(nodes.IterableWrapper(loader(world, workers, dataset=Indexed(world))))


SOURCES = {
    "list": lambda world: world.batches,
    "generator": lambda world: iter(Stream(world)),
    "map": lambda world: map(world.sample, itertools.cycle(range(LENGTH))),
    "stream": Stream,
    "table": lambda world: loader(world, False, dataset=data.TensorDataset(world.table)),
    "loader": lambda world: loader(world, False),
    "stateful loader": lambda world: stateful_loader(world, False),
    "nodes": lambda world: nodes_loader(world, False),
    "workers": lambda world: loader(world, True),
    "subclass with workers": lambda world: loader(world, True, Rewriting),
    "stateful workers": lambda world: stateful_loader(world, True),
    "nodes with workers": lambda world: nodes_loader(world, True),
}
WITHOUT_WORKERS = [name for name in SOURCES if "workers" not in name]


class Program:
    """Its choices follow from the seed alone. `wrap` puts a prefetcher around a source, or not."""

    def __init__(self, seed, kind, device, wrap):
        for seeder in (random.seed, np.random.seed, torch.manual_seed):
            seeder(seed)
        self.world, self.device = World(seed), device
        self.plan = self.world.plan
        kinds = [kind, self.plan.choice(WITHOUT_WORKERS)]
        self.sources = [SOURCES[each](self.world) for each in kinds]
        self.wrap = wrap
        self.wrapped = [wrap(source) for source in self.sources]
        self.states = [[], []]
        self.kept = []

    def run(self):
        for _ in range(4):
            self.loop(self.plan.choice([0, 0, 1]), may_nest=True)
        self.world.note("end", self.world.draw())
        return list(self.world.log)

    def loop(self, which, may_nest):
        plan = self.plan
        is_new = plan.random() < 0.2  # Many a program makes a prefetcher for each epoch.
        batches = iter(self.wrap(self.sources[which]) if is_new else self.wrapped[which])
        self.world.note("loop begins", which)
        for _ in range(plan.choice([0, 1, 3, 5, 30, 30] if may_nest else [1, 2])):
            if not self.take(batches):
                break
            self.step(which, may_nest)
        if plan.random() < 0.2:
            self.kept.append(batches)
        del batches
        self.world.note("loop is left", self.world.draw())

    def take(self, batches):
        try:
            with torch.set_grad_enabled(self.plan.random() < 0.8):
                batch = next(batches)
        except (KeyError, StopIteration) as error:
            error.__traceback__ = None  # A worker's error is in a cycle, which holds the iterator.
            self.world.note("raised", type(error))
            return type(error) is KeyError
        if self.device.type == "cuda" and self.plan.random() < 0.4:
            stall(milliseconds=3)
        # The copy is queued and the batch dropped, so memory that is reused early shows.
        self.world.note("batch", by_to(batch, self.device, copy=True))
        return True

    def step(self, which, may_nest):
        world, plan = self.world, self.plan
        world.steps += 1
        action = plan.choice(["none", "draw", "write", "wait", "save", "load", "nest", "kept"])
        owner = plan.choice([self.sources, self.wrapped])[which]
        if action == "draw":
            world.note("step", world.draw())
        elif action == "write":
            world.table += 1
            plan.choice(world.batches)["row"].neg_()
            world.batches.append(world.item(0))
        elif action == "wait":
            time.sleep(0.005)
        elif action == "save" and hasattr(owner, "state_dict"):
            self.states[which].append(by_to(owner.state_dict(), "cpu", copy=True))
            world.note("state", self.states[which][-1])
        elif action == "load" and self.states[which] and plan.random() < 0.5:
            owner.load_state_dict(by_to(plan.choice(self.states[which]), "cpu", copy=True))
        elif action == "nest" and may_nest and plan.random() < 0.4:
            self.loop(plan.choice([0, 1]), may_nest=False)
        elif action == "kept" and self.kept:
            self.take(plan.choice(self.kept))
