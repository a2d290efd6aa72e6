"""Sources that stop in the middle of a pull until a test lets them go on."""

import multiprocessing
import os
import threading

import torch
from support import eventually
from torch.utils.data import DataLoader


class Flag:
    """An event between processes. Unlike multiprocessing's, it survives the death of a waiter."""

    def __init__(self):
        self.value = multiprocessing.RawValue("b", 0)

    def set(self):
        self.value.value = 1

    def wait(self):
        eventually(lambda: self.value.value, seconds=60)


class Stalls:
    def __init__(self):
        self.stalled = Flag()
        self.released = Flag()
        self.resumed = Flag()
        self.worker = multiprocessing.RawValue("i", 0)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 1:
            self.worker.value = os.getpid()
            self.stalled.set()
            self.released.wait()
            self.resumed.set()
        return torch.tensor(index)

    def is_alive(self):
        return self.worker.value in [child.pid for child in multiprocessing.active_children()]


class Generating(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Blocks:
    """Its second pull blocks. Each loop is a new generator over one position."""

    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()
        self.position, self.is_inside = 0, False

    def __iter__(self):
        while True:
            yield self.pull()

    def pull(self):
        if self.position == 1 and not self.entered.is_set():
            self.is_inside = True
            self.entered.set()
            self.released.wait(60)
            self.is_inside = False
        self.position += 1
        return self.position - 1

    def release_soon(self):
        threading.Timer(0.1, self.released.set).start()
