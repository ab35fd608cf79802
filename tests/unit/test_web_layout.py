"""The web page's chart and patches, and tables for spreadsheets."""

import csv
import io

import pytest

from turnpike_core.values.tables import as_csv
from turnpike_web.chart import SERIES, stacked
from turnpike_web.patches import lines_by_path


def test_bars_stack_the_largest_series_first_under_a_round_scale_that_holds_the_limit():
    chart = stacked(["a", "b", "c"], {"a": {"x": 1, "y": 3}, "c": {"y": 2}}, limit=7)
    assert chart.series == ["y", "x"]
    assert chart.ticks == [(0, 100), (2, 75), (4, 50), (6, 25), (8, 0)]
    assert chart.limit_top == 12.5
    pieces = [[(piece.series, piece.top, piece.height) for piece in bar.pieces] for bar in chart.bars]
    assert pieces == [[(0, 62.5, 37.5), (1, 50, 12.5)], [], [(0, 75, 25)]]


def test_series_beyond_the_colours_are_drawn_as_one():
    chart = stacked(["a"], {"a": dict.fromkeys("abcdefghij", 0.001)})
    assert (len(chart.series), chart.has_others) == (SERIES, True)
    assert chart.bars[0].pieces[-1].series == SERIES
    assert chart.bars[0].pieces[-1].height == pytest.approx((10 - SERIES) * 10)


def test_a_patchs_lines_are_numbered_even_where_they_look_like_headers():
    patch = (
        'diff --git "a/caf\\303\\251 \\"b" "b/caf\\303\\251 \\"b"\nold mode 100644\nnew mode 100755\n--- a\n+++ b\n'
        "@@ -9,2 +9,2 @@\n same\n--- old\n+++ diff --git a/x b/x\n\\ No newline at end of file\n"
        "diff --git a/b c b/b c\nGIT binary patch\nliteral 2\n-cmZQz\n"
    )
    found = {path: [(x.kind, x.text, x.old, x.new) for x in lines] for path, lines in lines_by_path(patch).items()}
    assert found == {
        'café "b': [
            ("note", "old mode 100644", None, None),
            ("note", "new mode 100755", None, None),
            ("hunk", "@@ -9,2 +9,2 @@", None, None),
            ("same", "same", 9, 9),
            ("deleted", "-- old", 10, None),
            ("added", "++ diff --git a/x b/x", None, 10),
            ("note", "No newline at end of file", None, None),
        ],
        "b c": [],
    }


def test_no_cell_of_text_becomes_a_formula_and_numbers_stay_numbers():
    data = as_csv([["=1+1", " \t@x", "-2", "a;=b,\n", "é\ud800", -2.5]])
    rows = csv.reader(io.StringIO(data.decode("utf-8-sig")), quoting=csv.QUOTE_NONNUMERIC)
    assert list(rows) == [["'=1+1", "' \t@x", "'-2", "a;=b,\n", "é\\ud800", -2.5]]


@pytest.mark.parametrize(("rows", "shown"), [("-a\r\n+b\r\n", ["a", "b"]), ("-a\r\n+a\n", ["a\r", "a"])])
def test_line_ends_are_shown_only_where_they_differ(rows, shown):
    assert [line.text for line in lines_by_path(f"diff --git a/f b/f\n@@ -1 +1 @@\n{rows}")["f"][1:]] == shown
