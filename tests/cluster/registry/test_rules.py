"""What each change does to a name's versions."""

import random

import pytest
from registries import content

from lorafleet.cluster.errors import Conflict, NotFound
from lorafleet.cluster.registry import rules
from lorafleet.cluster.registry.records import Record, Version
from lorafleet.cluster.registry.rules import Patch
from lorafleet.worker.scheduler.slots import Capacity

ROLLBACK = Patch(rollback=True)


def having(*digests, keep=10):
    """A digest in capitals is staged."""
    record = Record(name="a")
    for digest in digests:
        mode = "stage" if digest.isupper() else "activate"
        record = rules.publish(record, content(digest), mode, keep)
    return record


def way_back(record):
    """The versions that one rollback after another would serve."""
    numbers = []
    while record.rollback_target:
        numbers.append((record := rules.patch(record, ROLLBACK)).active.number)
    with pytest.raises(Conflict, match="keeps no version that served before"):
        rules.patch(record, ROLLBACK)
    return numbers


def test_rollback_passes_over_staged_versions_and_those_rolled_back_from():
    record = rules.patch(having("good", "STAGED", "bad"), ROLLBACK)
    assert record.active.number == 1
    assert way_back(rules.publish(record, content("worse"), "activate", 10)) == [1]


def test_rollback_follows_the_order_of_serving_and_not_of_numbers():
    record = having("a", "B", "C")
    for number in (3, 2):
        record = rules.patch(record, Patch(number))
    assert way_back(record) == [3, 1]


def test_rollback_to_a_number_leaves_every_version_that_it_passes():
    record = rules.patch(having("a", "b", "c", "d"), Patch(2, rollback=True))
    assert (record.active.number, way_back(record)) == (2, [1])


def test_rollback_to_a_later_staged_version_can_be_undone():
    assert way_back(rules.patch(having("a", "B"), Patch(2, rollback=True))) == [1]


def test_staged_versions_are_dropped_before_any_that_served():
    assert list(having("a", "b", "c", *"DEFGH", keep=4).versions) == [1, 2, 3, 8]


def test_rollback_target_outlasts_the_limit():
    assert list(having("a", "b", "c", "D", "E", keep=1).versions) == [2, 3, 5]


def test_one_version_is_deleted_unless_it_is_active():
    record = rules.delete(having("a", "b", "c"), 2)
    assert (list(record.versions), way_back(record)) == ([1, 3], [1])
    with pytest.raises(Conflict, match="is active"):
        rules.delete(record, 3)
    with pytest.raises(NotFound, match="a@2"):
        rules.delete(record, 2)


def test_known_content_keeps_its_note_unless_it_is_given_another():
    record = rules.publish(Record(name="a"), content("x", note="first"), "activate", 3)
    for note, kept in (None, "first"), ("second", "second"):
        record = rules.publish(record, content("x", note=note), "activate", 3)
        assert record.versions[1].note == kept


@pytest.mark.parametrize("seed", range(20))
def test_any_run_of_changes_keeps_the_promises(seed):
    draw, record, keep = random.Random(seed), Record(name="a"), 1 + seed % 5
    numbered, served, left = {}, set(), set()
    for _ in range(200):
        before, step = record, draw.random()
        number = draw.choice(list(record.versions) or [None])
        if step < 0.5 or number is None:
            digest, mode = draw.choice("pqrstuvwxyz"), draw.choice(["activate", "stage"])
            record = rules.publish(record, content(digest), mode, keep)
            published = record.number_of(digest)
            spared = {published, record.active.number, record.rollback_target} - {None}
            assert len(record.versions) <= max(keep, len(spared))
            if before.active and mode == "stage":
                assert record.active == before.active
                assert record.rollback_target == before.rollback_target
            elif before.active and published != before.active.number:
                assert (record.active.number, record.rollback_target) == (
                    published,
                    before.active.number,
                )
            if (before.versions.keys() - record.versions.keys()) & served:
                assert record.versions.keys() - served <= {published}
        elif step < 0.65:
            record = rules.patch(record, Patch(number))
        elif step < 0.85 and record.rollback_target:
            record = rules.patch(record, ROLLBACK)
            assert record.active.number in served - left
            left.add(before.active.number)
        elif step < 0.97 and number != record.active.number:
            record = rules.delete(record, number)
        elif step >= 0.97:
            record = rules.delete(record, None)
        if record.active:
            served.add(record.active.number), left.discard(record.active.number)
        for number, each in record.versions.items():
            assert numbered.setdefault(number, each.digest) == each.digest
        assert set(record.staged) == record.versions.keys() - served
        assert Record.model_validate_json(record.as_json()) == record


def test_pins_count_equal_content_and_a_shared_table_once():
    def pin(name, digest):
        shared = content(digest, own_bytes=(10, 10), tables=[("table", (70, 70))])
        return Version(name, 1, shared, pinned=True)

    room, pinned = Capacity(slots=3, heads=3, bytes=100), [pin("a", "x"), pin("also a", "x")]
    rules.require_room_to_pin(None, pin("b", "y"), pinned, room, False)
    pinned.append(pin("b", "y"))
    rules.require_room_to_pin(None, pin("also b", "y"), pinned, room, False)
    with pytest.raises(Conflict, match="no unpinned slot"):
        rules.require_room_to_pin(None, pin("c", "z"), pinned, room, False)
