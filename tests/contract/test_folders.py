"""A learner leaves as a folder of safetensors and JSON, and comes back without data."""

import json
import shutil
from pathlib import Path

import torch

from fastbunch import load_pretrained
from fastbunch.cli import main
from fastbunch.core.train.loading import load_model
from helpers import same_batches


def test_a_folder_gives_the_same_learner_without_data(case, learn, source, tmp_path, cache):
    learn.fit(1)
    items = case.read(source, n_workers=0)[:5]
    used, batches = repr(case.use(learn)), list(learn.dls.test_dl(items, with_labels=True))
    figures = learn.validate(dl=learn.dls.test_dl(items, with_labels=True))
    folder = learn.save_pretrained("saved")
    assert {path.suffix for path in folder.rglob("*.*")} <= {".json", ".safetensors", ".md", ".ttf"}
    assert not any(str(tmp_path) in path.read_text() for path in folder.glob("*.json"))
    assert "valid\\_loss" in (folder / "README.md").read_text()

    shutil.move(folder, "moved")
    again = load_pretrained("moved", device="cpu", own=(own := case.own()))
    assert type(again) is type(learn) and not len(again.dls.train_ds) and repr(case.use(again)) == used
    loader = again.dls.test_dl(items, with_labels=True)
    with again.no_bar(), again.no_logging():
        assert same_batches(loader, batches) and again.validate(dl=loader) == figures
        assert same_batches([again.predict(items[0])[1:2]], [learn.predict(items[0])[1:2]])
        assert sorted(cb.name for cb in again.cbs) == sorted(cb.name for cb in learn.cbs)

    again.export("again.pkl")
    third = load_pretrained(again.save_pretrained("third"), device="cpu", own=own)
    assert third.figures == again.figures != {}
    torch.testing.assert_close(third.model.state_dict(), learn.model.state_dict(), rtol=0, atol=0)


def test_the_command_line_writes_a_folder_and_takes_one(case, commands, source, capsys):
    training = ["train", case.name, str(source), "--steps", "2", "--bs", "4", "--no-group-similar"]
    assert main([*training, *case.train_flags, "--out", "first"]) == 0
    (folder,) = (str(path.parent) for path in Path("first").glob("*/learner.json"))
    capsys.readouterr()
    scores = []
    for model in ("first/model.pkl", folder, "first"):
        assert main(["evaluate", model, str(source), "--json", "--device", "cpu"]) == 0
        scores.append(json.loads(capsys.readouterr().out))
    assert scores[0] == scores[1] == scores[2]
    assert main(["predict", folder, *case.predict_inputs(source)]) == 0

    assert main([*training, "--start-from", folder, "--out", "second"]) == 0
    before, after = (dict(load_model(run).model.named_parameters()) for run in ("first", "second"))
    distances = [(before[name] - after[name]).abs().max() for name in before]
    assert 0 < max(distances) < 0.02
