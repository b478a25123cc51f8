"""What release 0.2 exported under other options predicts as it did, and its runs go on as they began."""

import json
import pickle
import shutil

import numpy as np
import pytest
from fastai.learner import load_learner
from fasttransform import Pipeline
from PIL import Image

from detection import earlier_runs
from detection.making import painted
from fastbunch.detection import read_detection
from fastbunch.migrations.detection import second_checksum
from helpers import quietly
from release import STORED

FOLDER = STORED / "c5ce270-more" / "detection"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())


@pytest.mark.parametrize("name", ["parts", "backbone", "unvalidated", "stock"])
def test_an_export_predicts_as_it_did(name):
    learn, photo = load_learner(FOLDER / f"{name}.pkl"), painted(99).image
    for kind, image in {"colour": photo, "deep": Image.fromarray(photo[..., 0].astype(np.uint16) * 200)}.items():
        assert np.allclose(learn.predict(image)[1][:3, :15], EXPECTED[name][kind], atol=1e-5)
    if name != "stock":
        assert learn.threshold == EXPECTED[name]["threshold"]
        assert np.allclose(
            learn.detect(photo, threshold=0, tta=False).scores[:3], np.array(EXPECTED[name]["colour"])[:, 4]
        )


def test_the_transforms_of_a_stock_datasets_work_as_they_did():
    _, augment, _ = transforms = pickle.loads((FOLDER / "transforms.pkl").read_bytes())
    image, *targets = Pipeline(transforms, split_idx=1)(painted(8))
    assert image.shape == (3, 16, 24) and [part.tolist() for part in targets] == EXPECTED["transforms"]
    assert (augment.augment, augment.flip, augment(painted(8), split_idx=0).size) == ("deim", 0.25, (32, 32))


@pytest.mark.parametrize(
    "name, options",
    [
        ("default_size", {}),
        ("unpaired_keypoints_and_specks", {}),
        ("deep_files", {}),
        ("first_loss_on_a_backbone", {}),  # Begun with `QualityLoss` and Adam
        ("masks_before_their_head", {"masks": True}),  # Begun by release 0.1
    ],
)
def test_a_run_goes_on_as_it_began_however_often_it_is_resumed(tmp_path, monkeypatch, name, options):
    monkeypatch.chdir(tmp_path)
    shutil.copy(FOLDER / f"{name}.pt", "checkpoint.pt")
    for _ in range(2):
        with quietly():
            loss = earlier_runs.last_loss(getattr(earlier_runs, name), ".", **options)
        assert loss == pytest.approx(json.loads((FOLDER / f"{name}.json").read_text()), rel=1e-4)
        shutil.move("checkpoint.previous.pt", "checkpoint.pt")


def test_vocs_files_are_known_as_release_0_2_read_them(tmp_path):
    Image.new("RGB", (16, 12), "red").save(tmp_path / "a.bmp")
    objects = [
        f"<object><name>{name}</name><bndbox><xmin>{left}</xmin><ymin>3</ymin><xmax>9</xmax><ymax>8</ymax></bndbox></object>"
        for name, left in [("cell", 2), ("cell", 9)]
    ]
    (tmp_path / "a.xml").write_text(f"<annotation><filename>a.bmp</filename>{''.join(objects)}</annotation>")
    items = read_detection(tmp_path, n_workers=0)
    assert len(items[0].boxes) == 2 and second_checksum(items) == 0x860D2AF5 != items.checksum()
