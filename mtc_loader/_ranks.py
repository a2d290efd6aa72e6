"""Counts the training processes that share this machine's CPUs."""

import os
import re

import torch

# The variables in which torchrun, Open MPI, MPICH, MVAPICH and Slurm's srun give that number.
_LOCAL_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def _number_in(name: str) -> int:
    """The variable's first number, or 0. Slurm writes a list such as `4(x2),3`."""
    digits = re.match(r"[0-9]{1,6}", os.environ.get(name, ""))
    return int(digits[0]) if digits else 0


def world_size() -> int:
    group = torch.distributed
    return group.get_world_size() if group.is_available() and group.is_initialized() else 1


def local_ranks() -> int:
    """Lightning and `mp.spawn` tell only the world's size, of which each GPU here can hold one."""
    # An outer launcher may have started one task, which has then started the ranks.
    if told := next((n for n in map(_number_in, _LOCAL_COUNTS) if n > 1), None):
        return told
    if _number_in("LOCAL_WORLD_SIZE") == 1:
        return 1
    ranks = max(world_size(), _number_in("WORLD_SIZE"))
    return ranks if ranks == 1 else min(ranks, torch.cuda.device_count() or ranks)
