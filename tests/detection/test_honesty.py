"""Near-duplicates stay on one side, every object is scored, and results are in the photo's own pixels."""

import functools
import http.server
import pickle
import threading

import cv2
import numpy as np
import pytest
import torch
from fastai.learner import load_learner
from fasttransform import Transform

from detection.making import painted, with_extras, write, write_voc
from detection.test_caching import counted
from detection.test_learner import ColorFinder, NoLoss, bunch
from fastbunch import DataError, DataWarning, Limits
from fastbunch.core.data.groups import similar_sets
from fastbunch.detection import DetectionItem, EncodeDetection, detection_learner, lists, read_detection
from fastbunch.detection.lists import pack_detection
from fastbunch.detection.tracing import Untraceable, moved_back, traced

BOX = [[10, 10, 40, 40]]


def landscape(seed, size=(96, 64), cells=(6, 9)):
    coarse = np.random.default_rng(seed).integers(30, 220, (*cells, 3), dtype=np.uint8)
    return cv2.resize(coarse, size, interpolation=cv2.INTER_CUBIC)


def groups(items):
    _, numbers = np.unique(similar_sets(items), return_inverse=True)
    return sorted(np.flatnonzero(numbers == number).tolist() for number in range(numbers.max() + 1))


def test_mirrored_and_relit_copies_are_found_without_opening_an_image(tmp_path, monkeypatch):
    given = []
    for seed in range(20):
        photo = landscape(seed)
        darker = (255 * (photo / 255) ** 1.8).astype(np.uint8)
        glaring = (photo[::-1] * 1.35).clip(0, 255).astype(np.uint8)
        versions = [(photo, BOX), (darker, BOX), (photo[:, ::-1], [[56, 10, 86, 40]]), (glaring, [[10, 24, 40, 54]])]
        given += [
            DetectionItem(*each, ["a"], source=f"{seed}{name}.jpg") for name, each in zip("wxyz", versions, strict=True)
        ]
    items = read_detection(write_voc(tmp_path, given), n_workers=0)
    in_order, decodings = (
        items[np.argsort([int(item.image_id[:-1]) for item in items], kind="stable")],
        counted(monkeypatch, lists, "load_pixels"),
    )
    expected = np.arange(80).reshape(20, 4).tolist()
    assert groups(in_order) == expected and not decodings
    assert groups(pack_detection(given)) == expected


def test_roboflows_versions_stay_on_one_side_whatever_was_done_to_them(tmp_path):
    names = [f"shot{number // 3}_jpg.rf.{number:032x}.jpg" for number in range(60)]
    given = [DetectionItem(landscape(seed), BOX, ["a"], source=name) for seed, name in enumerate(names)]
    dls = bunch(write_voc(tmp_path, given), n_workers=0)
    train, valid = ({item.source.partition(".rf.")[0] for item in each.items} for each in dls.loaders)
    assert (len(train), len(valid)) == (15, 5) and not train & valid


def panning(seed, n_frames):
    scene = landscape(seed, (96 + 3 * n_frames, 64), (6, 9 + n_frames // 4))
    return [
        DetectionItem(scene[:, 3 * at :][:, :96], BOX, ["a"], source=f"clip{seed}-{at}.png") for at in range(n_frames)
    ]


def test_the_frames_of_each_video_are_one_group():
    items = read_detection([frame for seed in range(5) for frame in panning(seed, 12)])
    assert groups(items) == np.arange(60).reshape(5, 12).tolist()


def test_a_single_video_is_cut_into_stretches():
    assert groups(read_detection(panning(0, 100))) == np.arange(100).reshape(10, 10).tolist()


def test_different_moments_of_a_fixed_camera_are_not_chained():
    given, rng = [], np.random.default_rng(0)
    for number, (x, y) in enumerate(rng.permutation(np.mgrid[0:90:9, 0:54:9].reshape(2, -1).T)):
        pixels = landscape(0)
        pixels[y : y + 8, x : x + 8] = 255
        given.append(DetectionItem(pixels, [[x, y, x + 8, y + 8]], ["bird"], source=f"trap{number}.png"))
    assert len(read_detection(given).similar_pairs()) == 0


SCENES = [painted(seed, size=(128, 96), n_boxes=4) for seed in range(8)]


def finder(**options):
    dls = bunch(SCENES, size=128, valid_pct=0.5, group_similar=False, **options)
    return detection_learner(dls, ColorFinder(), loss_func=NoLoss())


def test_objects_outside_the_vocabulary_count_as_missed():
    learn = finder()
    test = read_detection(
        [SCENES[0], SCENES[1].replace(boxes=[*SCENES[1].boxes, [0, 0, 3, 3]], names=[*SCENES[1].names, "Red"])]
    )
    with pytest.warns(DataWarning, match="class 'Red': not in the vocabulary"):
        assert learn.validate(dl=learn.dls.test_dl(test))[2] == pytest.approx(3 / 4)
    assert learn.class_ap(test).loc["Red"].tolist() == [1, 0, 0]
    strange = read_detection([SCENES[0].replace(names=["Red"] * 4)])
    assert learn.validate(dl=learn.dls.test_dl(strange))[1:] == [0, 0]


def right_half(item):
    x = item.size[0] // 2
    return item.replace(image=item.image[:, x:], boxes=item.boxes - [x, 0, x, 0])


def right_half_as_a_library_does_it(item):
    """It hands back only boxes and names, and fewer of them."""
    x, is_kept = item.size[0] // 2, item.boxes[:, 2] > item.size[0] // 2
    boxes, names = (item.boxes[is_kept] - [x, 0, x, 0]).clip(0), np.array(item.names, object)[is_kept]
    return DetectionItem(item.image[:, x:], boxes, names)


def right_half_of_known_classes(item):
    return right_half(
        item.replace(names=[{"red": "red", "green": "green", "blue": "blue"}[name] for name in item.names])
    )


def turned_at_random(item):
    if np.random.rand() < 0.3:
        return item
    left, top, right, bottom = item.boxes.T
    return item.replace(image=np.rot90(item.image), boxes=np.c_[top, item.size[0] - right, bottom, item.size[0] - left])


def padded(item):
    return item.replace(image=np.pad(item.image, [(20, 0), (7, 9), (0, 0)]), boxes=item.boxes + [7, 20, 7, 20])


@pytest.mark.parametrize(
    "declared, least_x",
    [
        ({"item_tfms": right_half}, 64),
        ({"get_x": right_half_as_a_library_does_it}, 64),
        ({"item_tfms": right_half_of_known_classes}, 64),
        ({"item_tfms": [turned_at_random, padded]}, 0),
        ({"item_tfms": Transform(right_half, split_idx=0)}, 0),
        ({"item_tfms": lambda item: item.select(item.areas > 1e4)}, 0),
    ],
    ids=range(6),
)
def test_detect_answers_in_the_photos_own_pixels(tmp_path, declared, least_x):
    finder(fit="letterbox", **declared).export(tmp_path / "model.pkl")
    learn, photo = load_learner(tmp_path / "model.pkl"), SCENES[0]
    wanted = photo.boxes[photo.boxes[:, 0] >= least_x]
    for found in (learn.detect(photo.image, threshold=0.4), learn.detect([photo], threshold=0.4)[0]):
        assert found.size == photo.size and len(found.boxes) == len(wanted)
        assert np.abs(found.boxes[:, None] - wanted).max(2).min(0).max() < 1.5
    learn.threshold = 0.4
    assert learn.predict(photo.image)[0] == found


def test_a_random_transform_is_scored_against_the_boxes_that_the_model_saw():
    learn = finder(item_tfms=turned_at_random)
    assert learn.validate()[2] == pytest.approx(1) and learn.class_ap()["AP50"].tolist() == pytest.approx([1] * 3)


def test_masks_and_keypoints_are_moved_back_too():
    def mirrored(item):
        return item.replace(
            image=item.image[:, ::-1], boxes=item.boxes[:, [2, 1, 0, 3]] * [-1, 1, -1, 1] + [128, 0] * 2
        )

    photo = with_extras(SCENES[0])
    seen, matrix = traced(photo, [Transform(mirrored), Transform(padded)], EncodeDetection(vocab=["red"]))
    found = with_extras(padded(mirrored(SCENES[0]))).replace(scores=[1] * 4)
    back = moved_back(found, matrix, photo, photo.flip_idx)
    assert np.array_equal(seen.image, found.image) and np.array_equal(back.masks, photo.masks)
    assert np.allclose(back.boxes, photo.boxes) and np.allclose(back.keypoints, photo.keypoints)


def test_a_transform_that_cannot_be_undone_is_named_before_training():
    def bulge(item):
        return item.replace(image=item.image[::-1], boxes=item.boxes**2 / 128)

    with pytest.warns(UserWarning, match="bulge does not move boxes by"):
        learn = finder(item_tfms=bulge)
    with pytest.raises(Untraceable, match="split_idx=0"):
        learn.detect(SCENES[0])


@pytest.fixture
def link(tmp_path):
    """Of a photo on a server of the test's own, which serves it only with its token."""

    class Guarded(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if "token=swordfish" in self.path else self.send_error(403)

        def log_message(self, *_):
            pass

    write(tmp_path / "a.png", SCENES[0].image)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Guarded, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/a.png?token=swordfish"
        server.shutdown()


def test_an_image_behind_a_link_opens_and_its_secret_is_kept_nowhere(link, tmp_path):
    item = DetectionItem(link, SCENES[0].boxes, SCENES[0].names)
    assert item == pack_detection([item])[0] == read_detection(item)[0] == SCENES[0]
    learn = detection_learner(bunch(pack_detection([item]), bs=1, valid_pct=0), ColorFinder(), loss_func=NoLoss())
    found = learn.detect(link)
    learn.export(tmp_path / "model.pkl")
    kept = [
        pickle.dumps(found),
        (tmp_path / "model.pkl").read_bytes(),
        learn.save_coco(found, tmp_path / "a.json").read_bytes(),
    ]
    assert len(found.names) == 4 and torch.is_tensor(learn.dls.one_batch()[0])
    assert not any(b"swordfish" in each for each in kept)
    with pytest.raises(DataError, match="max_pixels=99"):
        learn.detect(link, limits=Limits(max_pixels=99))
