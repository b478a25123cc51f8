"""What a model's folder does with the user's own code, with damage, and with what it should never run."""

import json
from pathlib import Path

import pytest
import torch
from fastai.callback.core import Callback
from fastai.data.block import CategoryBlock, DataBlock
from fastai.data.transforms import Normalize, RandomSplitter
from fastai.metrics import F1Score, accuracy
from fastai.vision.all import ImageBlock, Resize
from fasttransform import Transform
from PIL import Image
from torch import nn

from fastbunch import BunchLearner, DataError, detection, load_pretrained
from fastbunch.cli import main
from fastbunch.text import MaskedTextBlock, TextItem, mlm_learner
from text.making import documents, loaders, tiny


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Shout(Transform):
    def __init__(self, mark):
        self.mark = mark

    def encodes(self, item: TextItem):
        return TextItem(item.text.upper() + self.mark)


class Bag(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.tokens, self.head = nn.Embedding(300, width), nn.Linear(width, 2)

    def forward(self, ids, attention, *others):
        return self.head(self.tokens(ids).mean(1)) + sum(each.mean() for each in others)


class Mine(Callback):
    pass


def parity(text):
    return ["<b>even</b>", "odd | *"][len(text) % 2]


def classifier():
    blocks = MaskedTextBlock(vocab_size=280), CategoryBlock
    dblock = DataBlock(blocks, get_y=parity, item_tfms=Shout("!"), splitter=RandomSplitter(seed=0))
    dls = dblock.dataloaders(documents(20), bs=4, device="cpu", group_similar=False)
    return BunchLearner(dls, Bag(), metrics=[accuracy, F1Score(), lambda *_: 1.0], cbs=Mine())


def test_the_users_own_parts_are_passed_in():
    learn = classifier()
    with learn.no_bar(), learn.no_logging():
        learn.fit(1)
    card = (learn.save_pretrained("model") / "README.md").read_text()
    assert r"Classes: \<b\>even\<\/b\>, odd \| \*." in card and "accuracy" in card and "own=[Bag, " in card
    with pytest.raises(TypeError, match=r"your own Bag, parity, Shout; .*own=\["):
        load_pretrained("model")
    with pytest.raises(TypeError, match="not like the one that was trained"):
        load_pretrained("model", own=[Bag(5), Shout])
    with pytest.raises(TypeError, match="not the class"):
        load_pretrained("model", own=[Bag, Shout])
    for shout in (Shout, Shout("?")):
        again = load_pretrained("model", own=[Bag(), shout])
        (label, _, chances), (expected, _, known) = again.predict("a cat"), learn.predict("a cat")
        assert label == expected and torch.equal(chances, known)
    assert [metric.name for metric in again.metrics] == ["accuracy", "f1_score"]
    with pytest.raises(TypeError, match="your own parity"):
        again.dls.test_dl(["a cat"], with_labels=True).one_batch()
    assert (
        len(load_pretrained("model", own=[Bag(), Shout, parity]).dls.test_dl(["a"], with_labels=True).one_batch()) == 3
    )
    assert main(["predict", "model", "a cat"]) == 1


def test_fastais_blocks_and_transforms_need_not_be_passed():
    rows = [(text, Path(f"{number}.png"), str(number % 2)) for number, text in enumerate(documents(12))]
    for number, (_, path, _) in enumerate(rows):
        Image.new("RGB", (9 + number, 12), (20 * number, 0, 99)).save(path)
    blocks = MaskedTextBlock(vocab_size=280), ImageBlock, CategoryBlock
    dblock = DataBlock.from_columns(
        blocks,
        item_tfms=Resize(8),
        batch_tfms=Normalize.from_stats([0.4] * 3, [0.2] * 3, cuda=False),
        splitter=RandomSplitter(seed=0),
    )
    dls = dblock.dataloaders(list(zip(*rows, strict=True)), bs=4, device="cpu", group_similar=False)
    learn = BunchLearner(dls, Bag())
    again = load_pretrained(learn.save_pretrained("model"), own=[Bag()])
    first, second = (each.get_preds(dl=each.dls.test_dl(rows))[0] for each in (learn, again))
    assert torch.equal(first, second) and list(again.dls.vocab) == ["0", "1"]


@pytest.fixture
def folder():
    return mlm_learner(loaders(), tiny()).save_pretrained("model")


def edit(folder, **changes):
    (folder / "learner.json").write_text(json.dumps(json.loads((folder / "learner.json").read_text()) | changes))


def test_damage_is_named(folder):
    for path in [path for path in folder.iterdir() if path.name != "README.md"]:
        sound = path.read_bytes()
        flipped = [sound[:-2] + bytes([sound[-2] ^ 1]) + sound[-1:]] * (path.suffix != ".json")
        for damaged in (sound[: len(sound) // 2], *flipped, None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            with pytest.raises(DataError, match=path.name):
                load_pretrained(folder)
        path.write_bytes(sound)
    load_pretrained(folder)
    edit(folder, version=2)
    with pytest.raises(DataError, match="format 2 by a later fastbunch"):
        load_pretrained(folder)
    with pytest.raises(ValueError, match="Cannot load the model './nowhere'"):
        load_pretrained("./nowhere")


@pytest.mark.parametrize(
    "loss",
    [
        {"$made": {"$name": "os:mkdir"}, "arguments": ["ran"], "id": -1},
        {"$partial": [{"$name": "builtins:eval"}, {"$tuple": ["open('ran', 'w')"]}, {}]},
        {"$name": "fastai.metrics:os.mkdir"},
        {"$name": "fastai.metrics:load_learner"},
        {"$name": "fastai.layers:Path"},
        {"$name": "fastbunch.core.data.loading.prefetch:_steps_in"},
        {"$name": "fastbunch.text.learner:MaskedLMLearner.export"},
        {"$object": "subprocess:Popen", "state": {}, "id": -1},
        {"$made": {"$name": "torch.nn.modules.linear:Linear"}, "arguments": [1, 1], "id": -1},
        {"$network": "network-2", "class": "pipeline"},
        {"$bytes": "../secret"},
    ],
    ids=str,
)
def test_a_folder_cannot_name_what_is_not_listed(folder, loss):
    Path("secret").write_text("mine")
    edit(folder, loss_func=loss)
    with pytest.raises(DataError, match="learner.json: (names|asks to call)"):
        load_pretrained(folder)
    assert not Path("ran").exists()


def test_saving_again_removes_only_the_earlier_models_files(folder):
    (folder / "notes.txt").write_text("mine")
    classifier().save_pretrained(folder)
    assert not (folder / "config.json").exists() and (folder / "notes.txt").exists()
    assert "Classes" in (folder / "README.md").read_text()
    (folder / "README.md").write_text("my words")
    assert (classifier().save_pretrained(folder) / "README.md").read_text() == "my words"


def test_a_name_on_the_hub_is_downloaded(folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"some/model": folder}[name])
    assert load_pretrained("some/model").fill("the <mask>") == load_pretrained(folder).fill("the <mask>")


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_configuration_cannot_name_a_kernel_on_the_hub(folder, key):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {key: "./no-such-kernel"}))
    assert load_pretrained(folder).model.network.config._attn_implementation == "sdpa"


def test_a_detector_of_transformers_comes_back():
    items = detection.demo_items(6)
    learn = detection.detection_learner(detection.DetectionDataBunch.from_source(items, bs=2, size=64), "d_fine")
    learn.threshold = 0.0
    again = load_pretrained(learn.save_pretrained("model"))
    first, second = (each.detect(items[:1])[0].boxes for each in (learn, again))
    assert len(first) and first.tolist() == second.tolist()
