"""All that is public is documented."""

import inspect

from api import comments, parameters, public_things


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
