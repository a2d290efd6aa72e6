"""Containers of other libraries, with the real ones."""

import copyreg
import pickle

import numpy as np
import pytest
import torch
from support import assert_same, library, run_script, send, send_counting

from mtc_loader import Prefetcher
from mtc_loader._workers.pickling import dumps

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def send_packed(batch, device, way, tensors):
    if way == "start_copy":
        return send(batch, device, way)
    result, stats = send_counting(batch, device, way)
    assert (stats.packed_tensors, stats.worker_batches) == (tensors, way == "worker")
    return result


def test_none_of_them_is_imported_by_us():
    run_script("""
        start_copy([object(), torch.ones(1)], "cpu").get()
        names = {"transformers", "torch_geometric", "tensordict", "torchvision", "lightning"}
        assert not names & set(sys.modules)
    """)


def test_hugging_face_batches_keep_their_encodings(device, way):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    ids = torch.tensor([[0, 1]])
    encoding = transformers.BatchEncoding({"input_ids": ids}, words.encode("a b"))
    feature = transformers.BatchFeature({"pixel_values": ids})
    text, image = send_packed([encoding, feature], device, way, tensors=2)
    assert (type(text), type(image)) == (type(encoding), type(feature))
    assert_same([text.input_ids, image["pixel_values"]], [ids.to(device)] * 2)
    assert text.word_ids() == [0, 1]
    assert encoding["input_ids"] is ids


@pytest.mark.parametrize("kind", ["Data", "HeteroData"])
def test_a_batch_of_graphs_can_still_be_split(device, way, kind):
    data = library("torch_geometric.data")
    edges = torch.tensor([[0, 1], [1, 0]])
    graphs = [getattr(data, kind)() for _ in range(2)]
    for index, graph in enumerate(graphs):
        (graph if kind == "Data" else graph["v"]).x = torch.full((2 + index, 1), index)
        (graph if kind == "Data" else graph["v", "to", "v"]).edge_index = edges
    batch = data.Batch.from_data_list(graphs)
    result = send_packed(batch, device, way, tensors=4)
    assert type(result) is type(batch)
    expected = batch.clone().to(device).to_data_list()
    assert_same(
        *([graph.to_dict() for graph in split] for split in (result.to_data_list(), expected))
    )
    assert batch.is_cuda is False
    assert batch.num_nodes == 5


def test_graph_batches_from_a_worker_define_no_class_each(device, monkeypatch):
    pyg = library("torch_geometric")
    graphs = [pyg.data.Data(torch.rand(2, 1), torch.tensor([[0], [1]])) for _ in range(12)]
    loader = pyg.loader.DataLoader(graphs, 2, num_workers=1)
    expected = [batch.to(device) for batch in loader]
    getter, calls = pyg.data.batch.DynamicInheritanceGetter, []
    theirs = getter.__call__
    monkeypatch.setattr(getter, "__call__", lambda *args: calls.append(1) or theirs(*args))
    for ours, plain in zip(Prefetcher(loader, device), expected, strict=True):
        assert (type(ours), vars(ours).keys()) == (type(plain), vars(plain).keys())
        assert_same(ours[1].to_dict(), plain[1].to_dict())
    assert len(calls) <= 1


@pytest.mark.parametrize("kind", ["Data", "HeteroData", "TemporalData"])
def test_only_stock_graph_batches_are_unpickled_without_their_constructor(kind):
    data = library("torch_geometric.data")
    batch = data.Batch(_base_cls=getattr(data, kind))
    pickled = dumps([batch])
    assert (b"_new_graph_batch" in pickled) == (kind != "TemporalData")
    (ours,) = pickle.loads(pickled)
    assert (type(ours), list(vars(ours))) == (type(batch), list(vars(batch)))


@pytest.mark.parametrize("way", ["__reduce__", "__reduce_ex__", "inherited", "registered"])
def test_a_graph_batch_that_is_pickled_in_another_way_still_is(monkeypatch, way):
    data = library("torch_geometric.data")
    batch = data.Batch.from_data_list([data.Data(torch.rand(2, 1))])

    def reduce(*_):
        return str, ("theirs",)

    if way == "registered":
        monkeypatch.setitem(copyreg.dispatch_table, type(batch), reduce)
    elif way == "inherited":
        monkeypatch.setattr(data.Batch, "__reduce__", reduce)
    else:
        monkeypatch.setattr(type(batch), way, reduce)
    assert pickle.loads(dumps([batch])) == ["theirs"]


@pytest.mark.parametrize("locked", [True, False])
def test_a_tensordict_keeps_its_size_and_lock_and_is_on_the_target(device, way, locked):
    tensordict = pytest.importorskip("tensordict")
    x = torch.rand(2, 3)
    entries = {"a": x, "inner": {"b": x}, "note": "text"}
    batch = tensordict.TensorDict(entries, [2], names=["sample"], lock=locked)
    result = send_packed(batch, device, way, tensors=2)
    assert (result.batch_size, result.is_locked, result.names) == ((2,), locked, ["sample"])
    assert result.device == result["inner"].device == device
    assert_same([result["a"], result["inner", "b"], result["note"]], [*[x.to(device)] * 2, "text"])
    assert batch.device is None


def test_torchvision_tensors_keep_class_and_metadata(device, way):
    tv = pytest.importorskip("torchvision.tv_tensors")
    boxes = tv.BoundingBoxes(torch.rand(3, 4), format="XYWH", canvas_size=(5, 6))
    batch = [boxes, tv.Image(torch.rand(3, 4, 4))]
    results = send_packed(batch, device, way, tensors=2)
    assert_same(results, [tensor.to(device) for tensor in batch])
    assert vars(results[0]) == vars(boxes)


@pytest.mark.parametrize("batched", [True, False])
def test_a_meta_tensor_keeps_class_and_metadata(device, way, batched):
    data = library("monai.data")
    image = data.MetaTensor(torch.rand(1, 4, 4, 4), affine=torch.eye(4) * 2, meta={"name": "a"})
    image.push_applied_operation({"class": "Flip"})
    image = data.list_data_collate([image, image]) if batched else image
    (result,) = send_packed([image], device, way, tensors=1)
    expected = image.to(device)
    assert type(result) is type(expected)
    assert_same(result.as_tensor(), expected.as_tensor())
    assert_same(*(dict(sorted(vars(each).items())) for each in (result, expected)))
    if not batched and result is not image:
        assert result.meta is not image.meta


def test_a_meta_tensor_loses_its_metadata_where_monai_tracks_none(device, monkeypatch):
    data = library("monai.data")
    image = data.MetaTensor(torch.rand(3))
    monkeypatch.setattr(data.meta_obj, "_TRACK_META", False)
    assert_same(send([image], device, "prefetcher"), [image.to(device, copy=True)])


@pytest.mark.parametrize("caches", [0, 1, 2])
def test_graph_indices_keep_their_order_and_caches(device, way, caches):
    pyg = library("torch_geometric")
    edges = pyg.EdgeIndex([[0, 1, 1], [1, 0, 2]], sparse_size=(3, 3), sort_order="row")
    index = pyg.Index([0, 1, 1], dim_size=3, is_sorted=True).fill_cache_()
    if caches:
        edges.fill_cache_(no_transpose=caches == 1)
    results = send_packed([edges, index], device, way, tensors=[3, 4, 2][caches])
    for result, source in zip(results, (edges, index), strict=True):
        assert type(result) is type(source)
        pair = result, source.to(device, copy=way != "start_copy")
        names = sorted(vars(pair[0]) | vars(pair[1]))
        assert_same(*({name: getattr(each, name) for name in names} for each in pair))


def test_mmengines_elements_move_what_their_own_to_moves(device, way):
    structures = library("mmengine.structures")
    boxes = torch.rand(2, 4)
    instances = structures.InstanceData(boxes=boxes, masks=np.ones(2), parts=list(boxes))
    sample = structures.BaseDataElement(metainfo={"scale": torch.ones(2)}, instances=instances)
    result = send_packed(sample, device, way, tensors=1)
    expected = sample.to(device)
    assert (type(result), type(result.instances)) == (type(sample), type(instances))
    assert_same(result.metainfo, expected.metainfo)
    assert_same(*(sorted(each.instances.items()) for each in (result, expected)))
    assert sample.instances.boxes is boxes
