"""The compiled resizing of upright images, against plain arithmetic."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from fastbunch.detection.augment.stretching import stretch

SIDES, STEPS = st.integers(1, 90), st.floats(0.05, 4)


@settings(max_examples=200)
@given(SIDES, SIDES, SIDES, SIDES, STEPS, STEPS, st.booleans(), st.integers(0, 999))
def test_any_stretch_is_bilinear_and_stays_in_its_area(height, width, rows, columns, across, down, flip, seed):
    rng = np.random.default_rng(seed)
    source, out = rng.integers(256, size=(height, width, 3), dtype=np.uint8), np.full((95, 95, 3), 7, np.uint8)
    color = np.c_[1.3 * np.eye(3) + rng.uniform(-0.4, 0.4, (3, 3)), rng.uniform(-50, 50, 3)]
    (x, y), across = rng.uniform(-3, [width + 3, height + 3]).tolist(), -across if flip else across
    stretch(source, out, (3, 2, 3 + columns, 2 + rows), (x, y), (across, down), color)

    places = np.meshgrid(y + down * np.arange(rows), x + across * np.arange(columns), indexing="ij")
    planes = (source @ color[:, :3].T + color[:, 3]).clip(0, 255).transpose(2, 0, 1)
    expected = np.stack([map_coordinates(plane, places, order=1, mode="nearest") for plane in planes], -1)
    drawn = out[2 : 2 + rows, 3 : 3 + columns]
    assert np.abs(drawn - expected).max() < 0.7
    drawn[:] = 7
    assert (out == 7).all()
