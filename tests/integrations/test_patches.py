"""Accelerate and Lightning are patched only while a prefetcher needs that."""

import pytest
from support import library, run_script

SCRIPT = """
    import importlib, types
    importlib.import_module("{package}")

    def functions():
        found = dict()
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] == "{package}":
                classes = [x for x in vars(module).values() if type(x) is type]
                for owner in (module, *classes):
                    for key, value in vars(owner).items():
                        if type(value) is types.FunctionType:
                            parts = value.__code__, value.__defaults__, value.__kwdefaults__
                            found[owner, key] = tuple(map(id, parts)), set(vars(value))
        return found

    before = functions()
    over_a_list = Prefetcher([1], "cpu")
    assert (list(over_a_list), functions()) == ([1], before)
    for _ in range(2):
        first, second = (Prefetcher(DataLoader([1]), "cpu") for _ in range(2))
        del first
        assert functions() != before
        del second
        assert functions() == before
"""


@pytest.mark.parametrize("package", ["accelerate", "lightning"])
def test_a_library_is_as_it_was_without_a_prefetcher_around_a_data_loader(package):
    library(package)
    run_script(SCRIPT.format(package=package))
