"""The benchmarks behind every speed figure. Run `python -m mtc_loader.bench --help`."""
