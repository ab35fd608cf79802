"""`make coverage` keeps to its time only if coverage is paused where it is said to be."""

import pytest
from coverage import Coverage


@pytest.mark.no_cover
def test_nothing_is_traced_in_a_test_marked_no_cover():
    assert Coverage.current() is None
