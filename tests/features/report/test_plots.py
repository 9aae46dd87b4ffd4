import math
import re

from hypothesis import given
from hypothesis import strategies as st

from gpuwitness.views import plots, prometheus
from gpuwitness.views.plots import Series, plot


def places(drawn):
    return [(float(x), float(y)) for x, y in re.findall(r"[ML](\S+) ([\d.]+)", drawn.traces[0].path)]


@given(st.lists(st.tuples(st.floats(), st.floats())))
def test_any_numbers_stay_inside_the_frame(points):
    drawn = plot("", "", Series("", [*points, (1, 1)]))
    assert all(plots.LEFT <= x <= plots.RIGHT and plots.TOP <= y <= plots.BOTTOM for x, y in places(drawn))
    assert 2 <= len(drawn.x_ticks) <= 8


def test_one_spike_in_ten_thousand_shows_in_a_small_plot():
    drawn = plot("", "", Series("", [(x, 10 if x == 7777 else 1) for x in range(10_000)]))
    assert len(places(drawn)) < 300
    assert (round(plots.LEFT + 0.7777 * (plots.RIGHT - plots.LEFT), 1), plots.TOP) in places(drawn)
    assert drawn.y_ticks[-1] == (plots.TOP, "10")


def test_nothing_to_draw_is_no_plot():
    assert plot("", "", Series("", [(0, math.nan)])) is None


def test_prometheus_text_escapes_labels_and_spells_every_number(tmp_path):
    samples = [({"card": 'a"\\\n} 1'}, 0.1), ({}, math.inf), ({}, math.nan), ({}, 3.0)]
    prometheus.write(tmp_path / "x.prom", [prometheus.Metric("m", "Help.", samples)])
    lines = ["# HELP m Help.", "# TYPE m gauge", 'm{card="a\\"\\\\ } 1"} 0.1', "m{} +Inf", "m{} NaN", "m{} 3"]
    assert (tmp_path / "x.prom").read_text().splitlines() == lines
    assert [path.name for path in tmp_path.iterdir()] == ["x.prom"]
