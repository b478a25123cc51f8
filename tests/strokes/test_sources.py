"""Tables, archives, URLs, saved and prepared sets, the data's own splits, and one scale for a hand."""

import gzip
import json
import shutil
import tarfile

import fsspec
import numpy as np
import pandas as pd
import pytest

from fastbunch import DataError, DataWarning, mix
from fastbunch.cli import main
from fastbunch.core.train import preparing
from fastbunch.strokes import StrokeDataBunch, StrokeItem, demo_items, demo_words, read_strokes, reject_strokes
from fastbunch.strokes.readers.cursive import synthetic_words
from fastbunch.strokes.readers.items import pack_strokes
from helpers import quietly, reasons
from strokes.making import canvas, drawing, objects, on_screen, word, write_iam, write_json, write_lines

PAIR = ("across", "backpack")


def read(source, **options):
    return read_strokes(source, n_workers=0, **options)


def texts(items):
    return [item.text for item in items]


def scales(items):
    """How many times as wide as in the font each item is."""
    return [item.offsets[:, 0].sum() / word(item.text).offsets[:, 0].sum() for item in items]


def steps(items):
    return [np.median(np.hypot(*item.offsets[:, :2].T)) for item in items]


def test_a_hand_has_one_scale_and_one_step_across_files(tmp_path):
    for text in PAIR:
        write_json(tmp_path / f"ada-{text}.json", canvas(text, writer="Ada"))
        write_json(tmp_path / f"bob-{text}.json", canvas(text, 40, writer="Bob"))
    together, alone = read(tmp_path), read(tmp_path, scale="sample")
    assert scales(together) == pytest.approx([scales(together)[0]] * 4, rel=1e-4)
    assert steps(together) == pytest.approx([steps(together)[0]] * 4, rel=0.05)
    assert scales(alone)[0] > 2 * scales(alone)[1]
    assert together.checksum() == read(tmp_path, scale="writer").checksum() != alone.checksum()
    write_json(tmp_path / "ada-more.json", canvas("noon", writer="Ada"))
    assert scales(read(tmp_path))[0] > scales(together)[0]


def test_without_a_writer_the_file_is_the_hand_and_long_texts_stand_alone(tmp_path):
    samples = [canvas(text) for text in (*PAIR, "a line of more than twenty letters", "o", ".")]
    items, alone = read(path := write_json(tmp_path / "a.json", samples)), read(samples)
    assert scales(items[[1, 3]]) == pytest.approx([scales(items[:1])[0]] * 2, rel=1e-4) and items[2] == alone[2]
    assert list(alone) == list(read(path, scale="sample")) and np.ptp(items[4].offsets[:, 1].cumsum()) < 5
    assert scales(read(path, scale="writer")[[2]]) == pytest.approx(scales(items[:1]), rel=1e-4)
    drawings = write_json(tmp_path / "b.json", [drawing(text) for text in PAIR])
    assert list(read(drawings)) == list(read(drawings, scale="sample")) != list(read(drawings, scale="writer"))


def test_scaling_and_resampling_are_chosen_apart():
    samples, raw = [canvas(text, writer="Ada") for text in PAIR], [len(word(text)) for text in PAIR]
    both, scaled, spaced = read(samples), read(samples, resample=False), read(samples, normalize=False, resample=True)
    assert scaled.lengths.tolist() == raw != both.lengths.tolist() and scales(scaled) == pytest.approx(scales(both))
    assert scales(spaced) == pytest.approx([3, 3]) and spaced.lengths.tolist() != raw
    assert list(read(samples, normalize=False, scale="writer")) == list(scaled)
    items = [word(text, writer="Ada") for text in PAIR]
    assert list(read(items)) == items and scales(read(items, scale="writer")) == pytest.approx(scales(both))
    with pytest.raises(ValueError, match="sized when they were first read"):
        read(both, scale="sample")
    with pytest.raises(ValueError, match="scale must be one of"):
        read(samples, scale="file")


def test_rejected_samples_and_other_devices_do_not_shape_a_hand(tmp_path):
    path = write_json(tmp_path / "a.json", [*map(canvas, PAIR), canvas("lily", 9)])
    reject_strokes(read(path)[2], tmp_path)
    assert list(read(path)) == list(read([canvas(text, writer="Ada") for text in PAIR]))
    with pytest.warns(DataWarning, match="far from the size"):
        items = read([canvas("be", unit, writer="Ada") for unit in (3, 3, 3, 0.01, 900)], errors="raise")
    assert scales(items) == pytest.approx([scales(items)[0]] * 5, rel=1e-4)


def test_scale_is_the_readers_as_a_name_and_the_blocks_as_a_number():
    samples = [canvas(text, writer="Ada") for text in PAIR]
    named, number = (StrokeDataBunch.from_source(samples, valid_pct=0, scale=each) for each in ("sample", 0.1))
    assert list(named.items) == list(read(samples, scale="sample")) and list(number.items) == list(read(samples))
    assert [len(dls.after_batch.fs) for dls in (named, number)] == [1, 2]


def test_triples_with_either_flag_and_single_characters():
    usual = read(sample := canvas("it"))[0]
    lifts = [list(point.values()) for point in sample["points"]]
    downs = [[x / 4, y, 1 - flag] for x, y, flag in lifts]
    about = {"asciiSequence": "it", "aspectRatio": 4, "author": "Ada"}
    items = read([{"text": "it", "points": lifts}, {"metadata": about, "points": downs}])
    assert list(items) == [usual, usual] and items.writers == ["", "Ada"]
    with pytest.warns(DataWarning, match="read as pen down"):
        assert read({"text": "it", "points": [[4 * x, y, flag] for x, y, flag in downs]})[0] == usual
    assert np.ptp(read(canvas("l"))[0].offsets[:, 1].cumsum()) == pytest.approx(17.4, rel=0.05)


LAYOUTS = {
    "points": lambda text: canvas(text)["points"],
    "strokes": lambda text: [stroke.tolist() for stroke in on_screen(text)],
    "drawing": lambda text: dict(zip("xy", zip(*drawing(text)["drawing"], strict=True), strict=True)),
}


@pytest.mark.parametrize("column", LAYOUTS)
def test_tables_read_as_the_same_rows_in_json(tmp_path, column):
    from datasets import Dataset

    rows = [{"text": text, column: LAYOUTS[column](text), "writer": "Ada", "split": "dev"} for text in PAIR]
    (frame := pd.DataFrame(rows)).to_parquet(tmp_path / "a.parquet")
    frame.to_feather(tmp_path / "a.arrow")
    frame.to_json(tmp_path / "columns.json")
    frame.assign(**{column: frame[column].map(json.dumps)}).to_csv(tmp_path / "a.csv")
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    write_json(tmp_path / "wrapped.json", {"version": 1, "samples": rows})
    for source in [*tmp_path.glob("*.*"), pd.read_parquet(tmp_path / "a.parquet"), Dataset.from_list(rows)]:
        items = read(source, normalize=False)
        assert list(items) == [StrokeItem(word(text).offsets * [3, 3, 1], text) for text in PAIR], source
        assert items.writers == ["Ada"] * 2 and items.splits.tolist() == ["val"] * 2


def test_a_table_without_ink_and_files_passed_over_are_named(tmp_path):
    pd.DataFrame({"text": ["a"]}).to_parquet(tmp_path / "a.parquet")
    (tmp_path / "b.isf").write_text("ink")
    with quietly():
        found = reasons(read([tmp_path, word("ok")]).report.skipped)
    assert "no column called points" in found["a.parquet"] and "passed over" in found["b.isf"]


def test_archives_and_urls_with_transcripts_and_a_review_list(tmp_path):
    root = write_lines(tmp_path / "data", ["one", "two"])
    write_iam(root, "a01-000u", ["three", "four"])
    for text in ("at", "be"):
        write_json(root / "collected" / f"{text}.json", canvas(text))
    write_json(root / "rejected_review.json", ["iam:0", "collected/:at.json"])
    fsspec.filesystem("memory").put(str(root), f"/{tmp_path.name}", recursive=True)
    packed = [shutil.make_archive(tmp_path / "all", kind, root) for kind in ("zip", "gztar")]
    for source in [*packed, f"memory://{tmp_path.name}"]:
        items = read(source)
        assert texts(items) == ["be", "three", "four", "two"] and items.checksum() == read(root).checksum()
        reject_strokes(items[:2], review := tmp_path / "mine.json")
        assert texts(read(source, review=review)) == ["at", "four", "one", "two"]
        review.unlink()
    for kind in ("lineStrokes", "ascii"):
        with tarfile.open(tmp_path / f"{kind}-all.tar.gz", "w:gz") as archive:
            archive.add(root / kind, kind)
    assert texts(read(tmp_path / "lineStrokes-all.tar.gz")) == ["three", "four"]


def test_what_was_saved_is_read_unchanged(tmp_path):
    items = read([canvas(text, writer="Ada") for text in PAIR])
    items[:1].save(tmp_path / "saved" / "train.npz")
    items[1].save(tmp_path / "saved" / "valid.json")
    assert list(read(tmp_path / "saved" / "train.npz")) == [items[0]]
    again = read(tmp_path / "saved")
    assert list(again) == list(items) and (again.writers, again.splits.tolist()) == (["Ada"] * 2, ["train", "val"])
    assert len(mix([items, again, read(tmp_path / "saved" / "train.npz"), demo_items(2)])) == 7


def test_a_prepared_set_has_the_scales_of_a_local_read(tmp_path, monkeypatch):
    monkeypatch.setattr(preparing, "divide", lambda found, *_: [[each] for each in found])  # A shard for each file
    for text in (*PAIR, "lily"):
        write_json(tmp_path / "data" / f"{text}.json", [canvas(text, writer="Ada")])
    write_json(tmp_path / "data" / "rejected_review.json", [".:lily.json#0"])
    assert main(["prepare", "strokes", str(tmp_path / "data"), "--out", str(tmp_path / "set")]) == 0
    local, prepared = read(tmp_path / "data"), read(tmp_path / "set")
    assert len(list((tmp_path / "set" / "shards").glob("*.items.npz"))) == 2 and texts(prepared) == list(PAIR)
    assert prepared.checksum() == local.checksum() != read(tmp_path / "data", scale="sample").checksum()


def test_sketch_rnn_keeps_its_splits(tmp_path):
    arrays = [np.int16(word(text).offsets) for text in "abcde"]
    np.savez(tmp_path / "cat.npz", train=objects(arrays[:3]), valid=objects(arrays[3:4]), test=objects(arrays[4:]))
    dls = StrokeDataBunch.from_source(tmp_path / "cat.npz")
    assert [each.items.splits.tolist() for each in dls.loaders] == [["train"] * 3, ["val"]]


def test_writers_stay_on_one_side_of_the_datas_splits_unless_the_user_has_groups(tmp_path):
    items = demo_items(80, letters="abcdefgh")
    items[:70].save(tmp_path / "data" / "train.npz")
    items[70:].save(tmp_path / "data" / "val.npz")

    def sides(source, **options):
        return [loader.items for loader in StrokeDataBunch.from_source(source, **options).loaders]

    assert list(map(len, sides(tmp_path / "data"))) == list(map(len, sides(items[:70], valid=items[70:]))) == [60, 10]
    assert list(map(len, sides(tmp_path / "data", groups=False, group_similar=False))) == [70, 10]
    assert list(map(len, sides(tmp_path / "data", by_writer=True))) == [60, 10]
    train, valid = sides(tmp_path / "data", pool_splits=True)
    assert len(train) + len(valid) == 80 and not set(train.writers) & set(valid.writers)
    train, valid = sides(items, groups=lambda item: item.text)
    assert not set(texts(train)) & set(texts(valid)) and set(train.writers) & set(valid.writers)
    with pytest.raises(ValueError, match="one or the other"):
        sides(items, groups=len, by_writer=True)


def test_planted_copies_are_found_and_other_takes_are_not():
    rng, samples = np.random.default_rng(0), list(synthetic_words(400, 10, seed=0))

    def exported(strokes):
        unit, every = rng.uniform(0.7, 3), rng.integers(1, 3)
        thinned = [np.delete(each, np.s_[2:-1:4], 0) if every > 1 else each for each in strokes]
        return [np.rint(each * unit + 500 + rng.normal(0, 0.2, each.shape)) for each in thinned]

    copies = [{"text": each["text"], "strokes": exported(each["strokes"])} for each in samples[:100]]
    pairs = {tuple(sorted(pair)) for pair in read(samples + copies).similar_pairs().tolist()}
    planted = {(number, 400 + number) for number in range(100)}
    assert len(pairs & planted) >= 95 and len(pairs - planted) < 5


def test_the_built_in_words_are_repeatable_and_in_other_hands_for_another_seed():
    first, again, other = (demo_words(12, n_writers=3, seed=seed) for seed in (0, 0, 1))
    assert list(first) == list(again) and len(set(first.writers) | set(other.writers)) == 6
    with pytest.raises(DataError, match="empty"):
        demo_words(0)


def zigzag(seed, size=1, **fields):
    heights = np.random.default_rng(seed).uniform(0, 20, 12)
    return {"strokes": [(np.c_[np.arange(12) * 4.0, heights] * size).tolist()], "text": "ab", **fields}


def test_one_writer_in_two_splits_does_not_turn_the_split_by_writer_off():
    rows = [zigzag(number, writer=f"w{number // 4}", split="train") for number in range(40)]
    dls = StrokeDataBunch.from_source([*rows, zigzag(99, writer="w0", split="test")])
    train, valid = (set(loader.items.writers) for loader in dls.loaders)
    assert valid and not train & valid and "w0" not in train


@pytest.mark.parametrize("n_training", [1, 3])
@pytest.mark.parametrize("split", ["val", "test"])
def test_held_out_rows_do_not_change_a_writers_scale(n_training, split):
    train = [zigzag(number, writer="Ada", split="train") for number in range(n_training)]
    held_out = [zigzag(9 + number, 3, writer="Ada", split=split) for number in range(5)]
    items = read(train + held_out)
    assert list(items[:n_training]) == list(read(train))
    assert items[-1].offsets[:, 0].sum() == pytest.approx(3 * items[0].offsets[:, 0].sum())


def test_forms_txt_says_who_wrote_a_form(tmp_path):
    for form in ("a01-000", "a01-000u", "a01-001"):
        write_iam(tmp_path, form, ["be"])
    assert read(tmp_path / "lineStrokes").writers == ["a01-000", "a01-000u", "a01-001"]
    (tmp_path / "forms.txt").write_text("# form writer\r\na01-000u 10027 x\r\na01-000\t10004\r\n")
    assert read(tmp_path / "lineStrokes").writers == read(tmp_path).writers == ["10004", "10027", "a01-001"]


def test_prepare_notices_a_corrected_transcript_and_a_new_review_list(tmp_path):
    def prepared():
        assert main(["prepare", "strokes", str(tmp_path / "iam"), "--out", str(tmp_path / "set")]) == 0
        return read(tmp_path / "set")

    transcript = write_iam(tmp_path / "iam", "a01-000", ["wrnog", "be"])
    assert texts(prepared()) == ["wrnog", "be"]
    transcript.write_text("CSR:\nwrong\nbe")
    assert texts(prepared()) == ["wrong", "be"]
    reject_strokes(read(tmp_path / "iam")[1], tmp_path / "iam" / "lineStrokes" / "a01")
    assert texts(prepared()) == ["wrong"]


def test_csv_is_read_from_a_folder_and_other_columns_are_meta(tmp_path):
    rows = [{"drawing": json.dumps(drawing(text)["drawing"]), "key_id": len(text), "word": "tent"} for text in PAIR]
    pd.DataFrame(rows).to_csv(tmp_path / "tent.csv", index=False)
    (tmp_path / "scores.csv").write_text("epoch,loss\n1,2.5\n2,2.1\n")
    with pytest.warns(DataWarning, match="scores.csv: not handwriting"):
        items = read(tmp_path, errors="raise")
    assert texts(items) == ["tent"] * 2 and [dict(item.meta) for item in items] == [{"key_id": 6}, {"key_id": 8}]
    assert len(items.report.skipped) == 1 and read(list(items), scale="sample")[1]["key_id"] == 8


def test_meta_has_plain_values_only():
    frame = pd.DataFrame([canvas("be", age=31, times=b"1", left=np.nan), canvas("at", age=7, times=b"3", left=1.0)])
    assert [dict(item.meta) for item in read(frame)] == [
        {"age": 31, "times": None, "left": None},
        {"age": 7, "times": None, "left": 1.0},
    ]


def test_samples_of_two_writers_are_no_near_duplicates_and_old_lists_need_no_signature():
    ink = np.array(zigzag(0)["strokes"])
    writers = ["Ada", "Bob", "Ada"]
    items = read(
        [{"strokes": ink + number / 99 * (ink > 9), "text": "ab", "writer": who} for number, who in enumerate(writers)]
    )
    assert items.column("signature")[2].tolist() == [1, 1, 1]
    assert items.similar_pairs().tolist() == pack_strokes(list(items)).similar_pairs().tolist() == [[0, 2]]
