"""What a release offered stays, and all of it is documented."""

import inspect

from api import PINNED, comments, inherited, lines, parameters, public_things


def test_nothing_public_has_gone_or_changed():
    assert not set(PINNED.read_text(encoding="utf-8").splitlines()) - {*lines(), *inherited()}


def test_everything_public_is_pinned():
    assert not set(lines()) - set(PINNED.read_text(encoding="utf-8").splitlines()), "run `python tests/api.py`"


def test_every_public_parameter_has_a_comment():
    missing = []
    for name, thing in public_things():
        if thing is not None:
            written = comments(thing)
            named = [
                each.name for each in parameters(thing) if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            ]
            missing += [f"{name}({each})" for each in named if not written.get(each)]
            missing += [name] * (not inspect.getdoc(thing))
    assert not missing
