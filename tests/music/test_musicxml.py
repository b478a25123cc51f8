"""MusicXML, rule by rule. Durations are written in quarters, and times come out in sixteenths."""

import pytest

from fastbunch import DataError
from fastbunch.music.formats.musicxml import parse_musicxml
from fastbunch.music.formats.score import fill_upbeat
from music.making import in_steps


def note(name, duration=1, extra="", **attributes):
    sound = "<rest/>" if name == "z" else f"<pitch><step>{name}</step><octave>4</octave></pitch>"
    written = " ".join(f"{key}={value!r}" for key, value in attributes.items())
    return f"<note {written}>{extra}{sound}<duration>{duration}</duration></note>"


def move(tag, duration):
    return f"<{tag}><duration>{duration}</duration></{tag}>"


def attributes(inner):
    return f"<attributes>{inner}</attributes>"


START = attributes("<divisions>1</divisions><time><beats>2</beats><beat-type>4</beat-type></time>")
C, D, E, F = (note(name, 2) for name in "CDEF")
OPEN = '<barline location="left"><repeat direction="forward"/></barline>'
CLOSE = '<barline><repeat direction="backward"/></barline>'
LOWER = "<staff>2</staff>"


def score(*parts, about="", **options):
    body = "".join(
        f'<part id="P{n}"><measure>{START}{"</measure><measure>".join(bars)}</measure></part>'
        for n, bars in enumerate(parts)
    )
    listed = f'<part-list><score-part id="P0">{about}</score-part></part-list>'
    return parse_musicxml(f"<score-partwise>{listed}{body}</score-partwise>".encode(), **options)


def ending(number, inner):
    line = f'<barline><ending number="{number}" type="{{}}"/></barline>'
    return line.format("start") + inner + line.format("stop")


@pytest.mark.parametrize(
    ("parts", "notes"),
    [
        pytest.param([[note("C") + move("forward", 1), D]], [(0, 60, 4), (8, 62, 8)], id="forward at the end"),
        pytest.param([[move("forward", 1) + note("C")]], [(4, 60, 4)], id="forward at the start"),
        pytest.param([[C + move("forward", 1), D]], [(0, 60, 8), (8, 62, 8)], id="forward past the bar line"),
        pytest.param([[C + move("backup", 2) + note("E"), D]], [(0, 60, 8), (0, 64, 4), (8, 62, 8)], id="backup"),
        pytest.param([[note("C", 2, "<cue/>") + note("E", 2, "<cue/><chord/>"), D]], [(8, 62, 8)], id="cue"),
        pytest.param([[note("C", 2, '<type size="cue">half</type>')]], [(0, 60, 8)], id="small notes sound"),
        pytest.param([[C + note("E", 1, "<chord/>"), D]], [(0, 60, 8), (0, 64, 4), (8, 62, 8)], id="chord"),
        pytest.param([[note("E", 0, "<grace/>") + C]], [(0, 60, 8), (0, 64, 0.5)], id="grace"),
        pytest.param([[note("C"), "", D]], [(0, 60, 4), (12, 62, 8)], id="upbeat and empty measure"),
        pytest.param([[note("z", 2), E], [note("C"), D]], [(0, 60, 4), (4, 62, 8), (4, 64, 8)], id="rest in an upbeat"),
        pytest.param(
            [[note("C"), D], [E, F]], [(0, 60, 4), (0, 64, 8), (8, 62, 8), (8, 65, 8)], id="a part that ends early"
        ),
        pytest.param(
            [[note("C", 2, '<notations><tied type="start"/></notations>'), note("C", 1, '<tie type="stop"/>')]],
            [(0, 60, 12)],
            id="ties",
        ),
        pytest.param([[C, attributes("<divisions>4</divisions>") + D]], [(0, 60, 8), (8, 62, 2)], id="new divisions"),
    ],
)
def test_times(parts, notes):
    assert in_steps(score(*parts)) == notes


@pytest.mark.parametrize(
    ("transpose", "pitches"),
    [
        ("<transpose><chromatic>-2</chromatic></transpose>", [58, 62, 60]),
        ("<transpose><chromatic>0</chromatic><octave-change>-1</octave-change></transpose>", [48, 52, 50]),
        ('<transpose number="2"><chromatic>3</chromatic></transpose>', [60, 64, 65]),
        ('<transpose number="2"><chromatic>0</chromatic><double/></transpose>', [60, 64, 62, 50]),
    ],
)  # fmt: skip
def test_transposition_in_a_part_of_two_staves(transpose, pitches):
    found = score([attributes(f"<staves>2</staves>{transpose}") + C + move("backup", 2) + note("D", 2, LOWER), E])
    assert found.pitch.tolist() == pitches and found.track.tolist()[:3] == [0, 0, 1]


@pytest.mark.parametrize(
    ("bars", "played"),
    [
        ([C, OPEN + D, E + CLOSE, F], "CDEDEF"),
        ([C + CLOSE.replace("/>", ' times="3"/>'), D], "CCCD"),
        ([C, ending("1, 2", D + CLOSE), ending(3, E), F], "CDCDCEF"),
        ([C + '<sound fine="yes"/>', D + '<sound dacapo="yes"/>'], "CDC"),
        ([C, '<sound segno="a" tocoda="b"/>' + D, E + '<sound dalsegno="a"/>', '<sound coda="b"/>' + F], "CDEDF"),
    ],
)
def test_repeats_hold_for_all_parts(bars, played):
    found = score(bars, [C, D, E, F][: len(bars)], repeats=True)
    assert "".join("C.D.EF"[pitch - 60] for pitch in found.pitch) == played * 2
    assert len(score(bars).notes) == len(bars)


def test_instruments_dynamics_tempos_and_pedals():
    about = """<part-name>Band</part-name>
        <midi-instrument id="a"><midi-program>5</midi-program></midi-instrument>
        <midi-instrument id="b"><midi-unpitched>37</midi-unpitched></midi-instrument>"""
    mark = "<direction><direction-type>{}</direction-type></direction>".format
    metronome = "<metronome><beat-unit>quarter</beat-unit><beat-unit-dot/><per-minute>c. 40</per-minute></metronome>"
    drum = '<note><unpitched/><duration>2</duration><instrument id="b"/></note>'
    first = mark(f'{metronome}<dynamics><p/></dynamics><pedal type="start"/>') + C
    found = score([first, mark('<pedal type="stop"/>') + note("D", 2, dynamics="50"), drum], about=about)
    assert found.notes[:, 2:].tolist() == [[60, 60, 0], [62, 45, 0], [36, 60, 1]]
    assert found.tracks.tolist() == [[4, 0], [4, 1]] and found.names == ("Band", "Band")
    assert found.tempos.tolist() == [[0, 1_000_000]] and found.metres.tolist() == [[0, 2, 4]]
    assert found.pedals[0].tolist() == [0, 960, 0]


def test_parts_that_disagree_are_reported_unless_the_rest_is_the_whole_measure():
    rest, other = note("z", 2), [C, note("D"), E]
    late = score([C, rest, F], other)
    assert late.time[1] == 4 * 480 and "measure 2, a part rests longer" in late.changes[0]
    fitted = score([C, rest.replace("<rest", '<rest measure="yes"'), F], other)
    assert fitted.time[1] == 3 * 480 and not fitted.changes


def direction(inner, after=""):
    return f"<direction><direction-type>{inner}</direction-type>{after}</direction>"


def dynamic(name, after=""):
    return direction(f"<dynamics><{name}/></dynamics>", after)


def instrument(name="a", **settings):
    inner = "".join(f"<midi-{key}>{value}</midi-{key}>" for key, value in settings.items())
    return f'<midi-instrument id="{name}">{inner}</midi-instrument>'


TWO, BACK = note("C") + note("D"), move("backup", 2)
LOW_TWO = note("E", 1, LOWER) + note("F", 1, LOWER)


@pytest.mark.parametrize(
    ("bars", "velocities"),
    [
        pytest.param(
            [dynamic("pp") + note("C") + dynamic("ff") + note("D") + BACK + LOW_TWO],
            [45, 120, 45, 120],
            id="first voice",
        ),
        pytest.param([TWO + BACK + dynamic("p", LOWER) + LOW_TWO], [60] * 4, id="second voice"),
        pytest.param(
            [note("C") + dynamic("f") + note("D") + BACK + dynamic("p") + E, F], [60, 60, 105, 105], id="next measure"
        ),
        pytest.param(
            [dynamic("f") + C + BACK + dynamic("p", LOWER) + LOW_TWO, D], [105, 105, 60, 60], id="each hand its own"
        ),
        pytest.param([dynamic("p", '<offset sound="yes">1</offset>') + TWO], [90, 60], id="offset"),
        pytest.param([dynamic("p", "<offset>1</offset>") + TWO], [60, 60], id="offset in print only"),
        pytest.param([C, dynamic("p", '<offset sound="yes">-2</offset>') + D], [60, 60], id="offset backwards"),
    ],
)
def test_dynamics_hold_from_their_time(bars, velocities):
    assert score(bars).velocity.tolist() == velocities


def test_an_offset_moves_tempos_and_pedals():
    tempo = direction("", '<offset sound="yes">2</offset><sound tempo="60"><offset>1</offset></sound>')
    pedal = direction('<pedal type="stop"/>', '<offset sound="yes">3</offset>') + direction('<pedal type="start"/>')
    found = score([tempo + pedal + C, D])
    assert found.tempos.tolist() == [[480, 1_000_000]] and found.pedals.tolist() == [[0, 1440, 0]]


@pytest.mark.parametrize(
    ("bars", "programs"),
    [
        pytest.param([C, f"<sound>{instrument(program=46)}</sound>{D}"], {60: 40, 62: 45}, id="sound"),
        pytest.param([C, f"<sound>{instrument(volume=50)}</sound>{D}"], {60: 40, 62: 40}, id="only louder"),
        pytest.param([C, f'<sound><instrument-change id="b"/></sound>{D}'], {60: 40, 62: 73}, id="change"),
        pytest.param([note("C", 2, '<instrument id="b"/>'), D], {60: 73, 62: 40}, id="named by a note"),
        pytest.param(
            [note("C") + direction("", f"<sound>{instrument(program=46)}</sound>") + note("D") + BACK + LOW_TWO],
            {60: 40, 62: 45, 64: 40, 65: 45},
            id="across a backup",
        ),
    ],
)
def test_program_changes(bars, programs):
    found = score(bars, about=instrument(program=41) + instrument("b", program=74))
    assert dict(zip(found.pitch.tolist(), found.program.tolist(), strict=True)) == programs


def test_channel_10_is_drums():
    assert [score([C], about=instrument(channel=n)).is_drum.tolist() for n in (9, 10)] == [[False], [True]]


@pytest.mark.parametrize(
    ("written", "semitones", "sounding"), [(2, -2, 0), (0, -3, 3), (1, -7, 0), (3, -12, 3), (-6, -2, 4)]
)
def test_a_transposing_part_has_the_key_that_sounds(written, semitones, sounding):
    key = attributes(f"<key><fifths>{written}</fifths></key>")
    shift = attributes(f"<transpose><chromatic>{semitones}</chromatic></transpose>")
    assert score([key + shift + C]).key_signatures.tolist() == [[0, sounding, 0]]


def test_a_repeat_is_taken_after_a_jump_if_it_says_so():
    def played(close):
        bars = [C, ending(1, D + close), ending(2, E + '<sound fine="yes"/>'), F + '<sound dacapo="yes"/>']
        return "".join("C.D.EF"[pitch - 60] for pitch in score(bars, repeats=True).pitch)

    assert played(CLOSE) == "CDCEFCE" and played(CLOSE.replace("/>", ' after-jump="yes"/>')) == "CDCEFCDCE"


def test_a_run_of_grace_notes_is_played_in_turn():
    run = note("E", 0, "<grace/>") + note("G", 0, "<grace/><chord/>") + note("F", 0, "<grace/>")
    assert in_steps(score([C, run + D])) == [(0, 60, 8), (7, 64, 0.5), (7, 67, 0.5), (7.5, 65, 0.5), (8, 62, 8)]
    assert in_steps(score([run + D])) == [(0, 64, 0.5), (0, 67, 0.5), (0.5, 65, 0.5), (1, 62, 7)]
    hurried = score([note("C", 0.25) + run + note("D", 1.75)])
    assert [onset for onset, _, _ in in_steps(hurried)] == [0, 0.5, 0.5, 0.75, 1]


@pytest.mark.parametrize(
    ("bars", "metres"),
    [
        pytest.param([note("C", 0.5), D, E], [[0, 1, 8], [240, 2, 4]], id="upbeat"),
        pytest.param([C, note("D", 3), E], [[0, 2, 4], [960, 3, 4], [2400, 2, 4]], id="long bar"),
        pytest.param([C, note("D") + CLOSE, note("E"), F, note("C")], [[0, 2, 4]], id="cut by a repeat sign"),
    ],
)
def test_the_metres_put_bar_lines_where_they_are_written(bars, metres):
    assert score(bars).metres.tolist() == metres


def test_an_upbeat_is_filled_for_a_tokenizer_that_lacks_its_metre():
    filled = fill_upbeat(score(['<sound tempo="60"/>' + note("C", 0.5), D, '<sound tempo="120"/>' + E]), [(2, 4)])
    assert in_steps(filled) == [(6, 60, 2), (8, 62, 8), (16, 64, 8)] and filled.metres.tolist() == [[0, 2, 4]]
    assert filled.tempos[:, 0].tolist() == [0, 1920]


def test_timewise():
    measure = '<measure><part id="a">{}</part><part id="b">{}</part></measure>'.format
    text = f"<score-timewise>{measure(START + C, START + E)}{measure(D, F)}</score-timewise>"
    assert in_steps(parse_musicxml(text.encode())) == [(0, 60, 8), (0, 64, 8), (8, 62, 8), (8, 65, 8)]


@pytest.mark.parametrize(
    ("bar", "reason"),
    [
        (note("C", "two"), "'two' where a number belongs"),
        (note("C", -1), "negative"),
        (note("H"), "the step 'H'"),
        (note("C", 10**12), "max_piece_steps"),
        (attributes("<divisions>0</divisions>"), "divisions"),
    ],
    ids=["word", "negative", "step", "long", "divisions"],
)
def test_bad_values(bar, reason):
    with pytest.raises(DataError, match=reason):
        score([bar])
