import hashlib
from functools import cached_property

import pytest

from gridcep.plan import rewrites
from gridcep.plan.stage import Stage


@pytest.fixture
def salt_ids(monkeypatch):
    """Call it, and all plans from then on have other ids."""

    def salt():
        plain = Stage.id.func
        salted = cached_property(lambda stage: hashlib.sha1(plain(stage).encode()).hexdigest())
        salted.__set_name__(Stage, "id")
        monkeypatch.setattr(Stage, "id", salted)

    return salt


@pytest.fixture
def drop_pass(monkeypatch):
    """Call it with the name of one of the planner's rewrites, and all plans from then on go without."""

    def drop(name):
        passes = rewrites.PASSES
        monkeypatch.setattr(rewrites, "PASSES", [each for each in passes if each.__name__ != name])

    return drop
