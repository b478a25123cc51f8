import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fastbunch.core.data.items import ItemList
from fastbunch.core.data.plans import PieceStreamPlan, StreamPlan, bucketed_plan
from fastbunch.core.data.splits import grouped_split
from fastbunch.core.data.store import Store, pack

lengths = st.lists(st.integers(0, 40), min_size=1, max_size=30).map(np.array)
sizes = st.integers(1, 9)


def steps(plan):
    return [plan.rows(step) for step in range(len(plan))]


@given(lengths, sizes, st.booleans())
def test_a_bucketed_plan_takes_each_item_once(lengths, bs, drop_last):
    plan = bucketed_plan(lengths, bs, np.random.default_rng(0), drop_last)
    taken = np.concatenate([plan.order[rows.slots] for rows in steps(plan)])
    dropped = len(lengths) % bs if drop_last and len(lengths) > bs else 0
    assert len(set(taken)) == len(taken) == len(lengths) - dropped


def test_a_bucketed_plan_does_not_always_drop_the_longest():
    assert any(9 in bucketed_plan(np.arange(10), 4, np.random.default_rng(seed), True).order for seed in range(5))


@given(lengths, sizes, sizes)
def test_a_stream_covers_every_token(lengths, bs, width):
    order = np.random.default_rng(0).permutation(len(lengths))
    plan, first = StreamPlan(order, lengths, bs, width), np.r_[0, lengths[order].cumsum()]
    seen = {
        (start + i) % first[-1]
        for rows in steps(plan)
        for start in first[rows.slots] + rows.offsets
        for i in range(width)
    }
    assert len(seen) == lengths.sum()
    assert all((rows.offsets < lengths[order[rows.slots]]).all() for rows in steps(plan))


@given(lengths, sizes, sizes)
def test_piece_windows_are_numbered_in_item_order_and_stay_in_their_row(lengths, bs, width):
    plan = PieceStreamPlan(np.random.default_rng(0).permutation(len(lengths)), lengths, bs, width)
    windows, previous = {}, []
    for rows in steps(plan):
        current = list(zip(plan.order[rows.slots].tolist(), rows.offsets.tolist(), strict=True))
        windows |= zip(rows.numbers.tolist(), current, strict=True)
        for row, (item, offset) in enumerate(current):
            assert offset == 0 if rows.fresh[row] else previous[row] == (item, offset - width)
        previous = current
    expected = [(item, offset) for item, length in enumerate(lengths) for offset in range(0, length, width)]
    assert windows == dict(enumerate(expected))


def keyed(keys):
    return ItemList(Store(pack([{"keys": np.array(each, np.uint64)} for each in keys]), {}))


@given(st.lists(st.lists(st.integers(0, 60), min_size=1, max_size=2), min_size=1, max_size=40), st.floats(0, 0.99))
def test_no_key_is_on_both_sides_of_a_split(keys, valid_pct):
    train, valid = grouped_split(keyed(keys), valid_pct)
    assert train and sorted(train + valid) == list(range(len(keys)))
    assert not {key for index in train for key in keys[index]} & {key for index in valid for key in keys[index]}


def test_a_split_follows_the_seed_but_not_the_order():
    items = keyed([[key] for key in range(200)])
    valid = grouped_split(items, 0.1, seed=1)[1]
    assert len(valid) == 20 and valid != grouped_split(items, 0.1, seed=2)[1]
    assert sorted(199 - index for index in grouped_split(items[::-1], 0.1, seed=1)[1]) == valid
