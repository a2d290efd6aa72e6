"""The code in the manual and in the docstrings runs, and the manual's links lead somewhere."""

import inspect
import re
import shutil
import tarfile
import textwrap

import pytest
import torch
from support import ROOT, library

import mtc_loader

ALL_PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
PAGES = [page for page in ALL_PAGES if "```python" in page.read_text()]
INTEGRATIONS = [
    "lightning.PrefetchCallback",
    "torchdata.PrefetchNode",
    "transformers.enable_prefetch",
]

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("_new_accelerator")]


@pytest.fixture
def names(tmp_path, monkeypatch):
    """The objects that the manual takes for the reader's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mtc_loader._images.demand.RENDERING_DEVICES", {"cuda", "cpu"})
    dataset = [{"images": torch.rand(3), "targets": torch.ones(2)} for _ in range(8)]
    model = torch.nn.Linear(3, 2).to("cuda" if torch.cuda.is_available() else "cpu")
    torch.save(model.state_dict(), "model.pt")
    (folder := tmp_path / "photos" / "cats").mkdir(parents=True)
    library("PIL.Image").radial_gradient("L").convert("RGB").save("photo.jpg")
    shutil.copy("photo.jpg", folder)
    with tarfile.open("photos.tar", "w") as archive:
        archive.add("photo.jpg")
    loader = torch.utils.data.DataLoader(dataset, 2)
    batch = next(iter(loader))
    return {
        "__name__": __name__,
        "dataset": dataset,
        "loader": loader,
        "model": model,
        "batch": batch,
        "targets": batch["targets"],
        "images": batch["images"].to(model.weight.device),
        "criterion": torch.nn.functional.mse_loss,
        "optimizer": torch.optim.SGD(model.parameters(), lr=0.1),
        "train_step": lambda batch: model(batch["images"]),
    }


def run(code, names):
    for module in re.findall(r"^(?:from|import) (\w+)", code, re.MULTILINE):
        library(module)
    exec(code if torch.cuda.is_available() else code.replace('"cuda"', '"cpu"'), names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_of_a_page_runs_in_order(page, names):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    for block in blocks:
        run(block, names)
    assert any("mtc_loader" in block for block in blocks)


@pytest.mark.parametrize("name", [*mtc_loader.__all__, *INTEGRATIONS])
def test_a_public_name_is_in_the_reference_and_has_an_example_that_runs(name, names):
    module, _, name = name.rpartition(".")
    names |= {**vars(mtc_loader), "torch": torch, "DataLoader": torch.utils.data.DataLoader}
    if module:
        names[module] = library(module)
        names["nodes"] = library("torchdata.nodes") if module == "torchdata" else None
        names[name] = getattr(library(f"mtc_loader.{module}"), name)
    _, example = inspect.getdoc(names[name]).split("\nExample:\n")
    run(textwrap.dedent(example), names)
    assert re.search(rf"^##.*\b{name}\b", (ROOT / "docs" / "api.md").read_text(), re.MULTILINE)


@pytest.mark.skipif(not (ROOT / "src").is_dir(), reason="needs the sources")
@pytest.mark.parametrize("page", ["CONTRIBUTING.md", "docs/architecture.md"])
def test_every_path_for_contributors_exists(page):
    paths = re.findall(r"`((?:src|mtc_loader|tests|tools)/[\w./]+)`", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]
            assert anchor in slugs, (path, anchor)
