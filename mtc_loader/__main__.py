"""Tools that come with mtc_loader. The benchmark is `python -m mtc_loader.bench`."""

import argparse

from ._info import describe


def main() -> None:
    parser = argparse.ArgumentParser("python -m mtc_loader", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="command")
    commands.add_parser("info", help="print the build, torch, CUDA, oneTBB, threads and devices")
    parser.parse_args()
    for name, value in describe().items():
        print(f"{name + ':':<15}{value}")


if __name__ == "__main__":
    main()
