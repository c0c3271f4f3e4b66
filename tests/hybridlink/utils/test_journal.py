import pytest

from hybridlink.errors import InputError
from hybridlink.utils.journal import journal_of


def squares(out, items, settings="a", stop_at=None):
    """The results, and the items that had to be worked on."""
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


def test_results_count_up_to_the_first_item_that_changed(stopped):
    assert squares(stopped, [0, 1, 7, 3]) == ([None, 1, 49, 9], [7, 3])


def test_other_settings_start_afresh(stopped):
    assert squares(stopped, range(3), settings="b")[1] == [0, 1, 2]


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
