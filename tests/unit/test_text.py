import pytest

from turnpike_core.values.text import joined


@pytest.mark.parametrize(("names", "text"), [("", ""), ("a", "a"), ("ab", "a and b"), ("abcd", "a, b, c and d")])
def test_names_are_joined_as_in_a_sentence(names, text):
    assert joined(iter(names)) == text
