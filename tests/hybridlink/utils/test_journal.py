import pytest

from hybridlink.errors import InputError
from hybridlink.utils.journal import journal_of


def squares(out, items, settings="a", stop_at=None):
    """Return the results, and the items that had to be worked on."""
    worked = []

    def work(rest):
        for item in rest:
            if item == stop_at:
                raise KeyboardInterrupt
            worked.append(item)
            yield item**2 or None

    with journal_of(out, settings) as journal:
        return [*journal.results(items, work)], worked


@pytest.fixture
def stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        squares(tmp_path / "out", range(6), stop_at=4)
    return tmp_path / "out"


def test_only_what_is_missing_is_worked_on_and_nothing_is_left(stopped):
    assert squares(stopped, range(6)) == ([None, 1, 4, 9, 16, 25], [4, 5])
    assert not [*stopped.parent.iterdir()]


def test_only_the_item_that_changed_is_worked_on(stopped):
    assert squares(stopped, [0, 1, 7, 3, 8]) == ([None, 1, 49, 9, 64], [7, 8])


@pytest.mark.parametrize("other", [{"items": range(3), "settings": "b"}, {"items": range(2)}], ids=["option", "limit"])
def test_a_finished_job_with_other_options_loses_no_result(stopped, other):
    assert squares(stopped, **other)[1] == ([0, 1, 2] if "settings" in other else [])
    assert squares(stopped, range(6))[1] == [4, 5]


def test_samples_outlive_their_job(tmp_path):
    with journal_of(tmp_path / "out", "a", keep=True) as journal:
        assert [*journal.results([2], lambda items: (item**2 for item in items))] == [4]
    assert squares(tmp_path / "out", [2, 3]) == ([4, 9], [3])


@pytest.mark.parametrize("lost", [1, 2, 5])
def test_a_line_that_was_cut_short_is_done_again(stopped, lost):
    (path,) = stopped.parent.iterdir()
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(KeyboardInterrupt):
        squares(stopped, range(6), stop_at=5)
    assert squares(stopped, range(6)) == ([None, 1, 4, 9, 16, 25], [5])


def test_two_processes_do_not_write_one_file(tmp_path):
    with journal_of(tmp_path / "out", None), pytest.raises(InputError, match="another process"):
        squares(tmp_path / "out", range(3))
