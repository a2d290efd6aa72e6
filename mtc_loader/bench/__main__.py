"""Checks results, then times mtc_loader in turns beside its rivals."""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

from .._cli.info import describe
from .._devices import resolve_device
from .._options import positive_int
from . import (
    chart,
    checkpoints,
    contiguity,
    copies,
    costs,
    jobs,
    models,
    overlap,
    own_loader,
    photos,
    recipes,
    rivals,
    saves,
    shaping,
    shards,
    trainers,
    training,
    whole_jobs,
    workers,
    workloads,
)
from .table import Table
from .timing import Bench

SUITES: dict[str, Callable[[Bench], Iterator[Table]]] = {
    "upload": copies.uploads,
    "download": copies.downloads,
    "structures": copies.structures,
    "records": copies.records,
    "options": copies.options,
    "shaping": shaping.shapes,
    "latency": costs.latency,
    "scaling": costs.scaling,
    "resources": costs.resources,
    "contiguity": contiguity.overhead,
    "checkpoint": checkpoints.loads,
    "shards": shards.loads,
    "models": models.loads,
    "save": saves.stalls,
    "workers": workers.hand_off,
    "trainers": trainers.races,
    "training": training.steps,
    "overlap": overlap.steps,
    "jobs": whole_jobs.races,
    "turns": whole_jobs.close_races,
    "photos": photos.epochs,
    "decoding": photos.kernels,
}
CHARTS = {"upload": chart.draw_speedups, "photos": chart.draw_rates}
NEED_A_GPU = {
    "download",
    "shaping",
    "latency",
    "scaling",
    "resources",
    "models",
    "save",
    "shards",
    "trainers",
    "training",
    "overlap",
    "jobs",
    "turns",
    "photos",
    "decoding",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m mtc_loader.bench", description=__doc__)
    add = parser.add_argument
    add("--suite", nargs="+", choices=[*SUITES, "all"], default=["upload"], help="default: upload")
    add("--workload", nargs="+", choices=workloads.BATCHES, help="for upload, workers and trainers")
    add("--job", nargs="+", choices=jobs.JOBS, default=list(jobs.JOBS), help="for jobs and turns")
    add("--size", nargs="+", type=int, default=[], help="their batch sizes (default: their own)")
    add("--photos", type=Path, metavar="FOLDER", help="JPEG files (default: made-up ones)")
    add("--device", help="default: the current GPU, or else the CPU")
    add("--rounds", type=int, default=5, help="turns for each rival (default: 5)")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--chart", type=Path, metavar="FILE", help="draw upload or photos (needs matplotlib)")
    add("--loader", metavar="pkg.module:function", help="time the loader that this returns")
    add("--step", metavar="pkg.module:function", help="for --loader: run this on each batch")
    add("--batches", type=int, default=200, help="for --loader (default: 200)")
    return parser


def _check(args: argparse.Namespace) -> Bench:
    for path in (args.json, args.chart):
        if path and not path.parent.is_dir():
            raise ValueError(f"there is no folder {path.parent} to write {path.name} in")
    if args.chart and (args.loader or len(CHARTS.keys() & set(args.suite)) != 1):
        raise ValueError("--chart draws one suite: upload or photos")
    if args.photos:
        recipes.files_in(args.photos)
    if args.chart and rivals.optional("matplotlib") is None:
        raise ValueError("--chart needs matplotlib: pip install matplotlib")
    if args.step and not args.loader:
        raise ValueError("--step runs on the batches of --loader")
    positive_int("--batches", args.batches)
    names = args.workload or list(workloads.BATCHES)
    sizes = [positive_int("--size", size) for size in args.size]
    rounds = positive_int("--rounds", args.rounds)
    return Bench(resolve_device(args.device), rounds, names, args.job, sizes, args.photos)


def main() -> None:
    parser = _parser()
    args = parser.parse_args()
    try:
        bench = _check(args)
        factory = own_loader.find_function(args.loader) if args.loader else None
        step = own_loader.find_function(args.step) if args.step else None
    except (RuntimeError, ValueError) as error:
        parser.error(str(error))
    # A thread that has not asked yet would take over the one thread that a DataLoader's pinning
    # sets for itself, which slows the rivals' large copies in later suites.
    torch.get_num_threads()
    on_gpu = bench.device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(bench.device)
    machine = describe()
    print("; ".join(f"{name}: {value}" for name, value in machine.items()), end="\n\n")
    tables: list[Table] = []
    if factory is not None:
        table, stats = own_loader.compare(bench, factory, step, args.batches)
        tables.append(table)
        print(table, stats, sep="\n")
    suites = SUITES if "all" in args.suite else args.suite
    for name in [] if factory else suites:
        if name in NEED_A_GPU and not on_gpu:
            print(f"Skipped {name}: it needs a GPU.\n")
            continue
        first = len(tables)
        for table in SUITES[name](bench):
            tables.append(table)
            print(table, flush=True)
        if name in CHARTS and args.chart:
            CHARTS[name](
                tables[first], torch.cuda.get_device_name() if on_gpu else "CPU", args.chart
            )
    if args.json:
        results = {"machine": machine, "tables": list(map(dataclasses.asdict, tables))}
        args.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
