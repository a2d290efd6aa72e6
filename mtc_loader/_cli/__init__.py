"""Tools that come with mtc_loader. The benchmark is `python -m mtc_loader.bench`."""

import argparse
import sys

from .._devices import resolve_device
from .._options import positive_int
from .info import describe
from .soak import soak


def main() -> None:
    parser = argparse.ArgumentParser("python -m mtc_loader", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print the build, torch, CUDA, oneTBB, threads and devices")
    soaking = commands.add_parser("soak", help="send random batches and check every byte")
    soaking.add_argument("--batches", type=int, default=100_000, help="default: 100000")
    soaking.add_argument("--device", help="default: the current GPU, or else the CPU")
    soaking.add_argument("--workers", type=int, default=2, help="default: 2")
    soaking.add_argument("--seed", type=int, default=1, help="default: 1")
    args = parser.parse_args()
    if args.command == "info":
        for name, value in describe().items():
            print(f"{name + ':':<15}{value}")
        return
    try:
        device = resolve_device(args.device)
        for name in ("batches", "workers", "seed"):
            positive_int(f"--{name}", getattr(args, name))
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))
    sys.exit(0 if soak(args.batches, device, args.workers, args.seed) else 1)
