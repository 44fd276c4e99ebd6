"""The report is whole, self-contained and repeatable, and its figures show the numbers that they are given."""

import re

import matplotlib
import pytest
from matplotlib.figure import Figure

from structdrop_fast.study.report._figures import learning, members, rates, reliability_points, risks
from structdrop_fast.study.report._publish import write_report

ODD = '<script>"$\\bad{$&\udce9\0\u732b'
DATA = {
    "name": ODD,
    "classes": [ODD],
    "image_shape": [3, 8, 8],
    "train": 9,
    "validation": 0,
    "test": 5,
    "unfamiliar": 0,
}


def bins(*rows):
    return [{"low": 0, "high": 1, "count": n, "confidence": c, "accuracy": a} for n, c, a in rows]


def method(name, accuracy, nll):
    values = {"accuracy": accuracy, "nll": nll, "brier": 0.2, "ece": 0.03}
    estimates = {key: {"value": value, "standard_error": 0.004} for key, value in values.items()}
    reliability = bins((2, 0.3, 0), (40, 0.6, 0.5), (900, 0.99, 0.95))
    parts = ("calibration_error", "squared_error", "resolution", "label_variance", "within_bins")
    details = {"reliability": reliability, "calibration": dict(zip(parts, (0.01, 0.2, 0.06, 0.22, 0.03), strict=True))}
    return {"method": name, "p": 0.1, "members": 30, "temperature": None, **details, **estimates}


RATES = {f"{part}_{measure}": [0.5, 0.6] for part in ("validation", "test") for measure in ("nll", "accuracy")}
ERRORS = {"member_error": 0.5, "ambiguity": 0.1, "ensemble_error": 0.4, "correlation": 0.78, "floor": 0.39}
CURVES = [
    {"acquisition": "bald", "labels": [10, 20], "accuracy": [[0.5, 0.7], [0.5, 0.8]]},
    {"acquisition": "random", "labels": [10, 20], "accuracy": [[0, 0.6]]},
]
RESULTS = {
    "settings": {ODD: ODD, "p": [0.1, 0.2], "unset": None},
    "data": DATA,
    "methods": [method("channel", 0.9, 0.3), method(ODD, 0.8, None)],
    "agreement": [{"method": ODD, "p": None, "members": 5, "kappa": None, "member_accuracy": 1, "correlation": None}],
    "against_members": [{"method": ODD, "p": 0.1, "members": [1, 2], "accuracy": [0.8, 0.9], "ece": [0.1, 0.05]}],
    "against_p": [{"method": "channel", "chosen": 0.1, "p": [0.1, 0.2], **RATES, "test_nll": [None, None]}],
    "risk_coverage": [{"method": ODD, "coverage": [0.5, 1], "risk": [0.1, 0.3], "area": 0.2}],
    "unfamiliar": [{"method": ODD, "test_entropy": 0, "unfamiliar_entropy": 0, "auroc": 0.4}],
    "ambiguity": [{"method": ODD, "p": 0.1, "members": 30, "enough_members": None, **ERRORS}],
    "active": [{"settings": {"dropout": kind, "p": 0.1}, "data": DATA, "curves": CURVES} for kind in ("block", ODD)],
}

pytestmark = pytest.mark.filterwarnings("error")


def report(results, folder):
    write_report(results, folder / "report.html")
    return (folder / "report.html").read_text(encoding="utf-8")


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    return report(RESULTS, tmp_path_factory.mktemp("report"))


def test_the_page_stands_alone(page):
    assert page.count("<section") == 14
    assert not re.search(r"<script|<link|<img|https?:|src=|\0", page)
    assert "<h1>Calibration on &lt;script&gt;&#34;$\\bad{$&amp;\\udce9\\x00\u732b</h1>" in page
    ids = re.findall(r' id="([^"]*)"', page)
    assert len(set(ids)) == len(ids)
    assert set(re.findall(r'(?:href="|url\()#([^")]*)', page)) <= set(ids)


def test_the_tables_hold_the_numbers(page):
    assert "<td><b>90.00</b> <small>± 0.40</small><td>0.300 <small>± 0.004</small>" in page
    assert "<td>80.00 <small>± 0.40</small><td>\N{EN DASH}<td>" in page
    assert "<td>75.0 <small>± 7.1</small><td>50.0 <small>± 14.1</small>" in page
    assert "<td>0.0100<td>0.2000<td>0.0600<td>0.2200<td>0.0300" in page
    assert "<td>0.5000<td>0.1000<td>0.4000<td>0.3900<td>\N{EN DASH}" in page


def test_the_bytes_repeat_whatever_the_users_settings(tmp_path):
    results = {"against_members": RESULTS["against_members"]}
    first = report(results, tmp_path)
    with matplotlib.rc_context({"text.usetex": True, "axes.facecolor": "red"}):
        assert report(results, tmp_path) == first
        assert matplotlib.rcParams["text.usetex"]
    assert first.count("<section") == 1


def test_absent_and_empty_sections_are_left_out(tmp_path):
    empty = {"methods": [], "against_p": [], "active": [RESULTS["active"][0] | {"curves": []}]}
    assert "There are no results" in report({}, tmp_path)
    assert re.findall("<h2>(.*)</h2>", report(empty, tmp_path)) == ["Active learning settings, block dropout 0.1"]


def test_sparse_bins_are_pooled_and_no_image_is_lost():
    low, high = reliability_points(bins((10, 0.2, 0), (30, 0.6, 0.8), (95, 0.9, 1), (5, 1, 1)))
    assert low[:3] == pytest.approx((40, 50, 10))
    assert high == pytest.approx((100, 90.5, 9.5, 96.3 - 90.5, 9.5), abs=0.01)  # Wilson: 100 of 100 gives 96.3%
    assert [point.images for point in reliability_points(bins((1, 0.2, 0), (2, 0.9, 1)))] == [3]
    assert reliability_points([]) == []


@pytest.mark.parametrize(
    ("chart", "panel", "expected"),
    [
        (members(RESULTS["against_members"]), 0, [80, 90]),
        (members(RESULTS["against_members"]), 1, [10, 5]),
        (rates(RESULTS["against_p"]), 2, [50, 60]),
        (risks(RESULTS["risk_coverage"]), 0, [10, 30]),
        (learning(CURVES), 1, [50, 15]),
    ],
)
def test_curves(chart, panel, expected):
    axes = Figure().add_subplot()
    chart.panels[panel].draw(axes)
    assert list(axes.lines[0].get_ydata()) == pytest.approx(expected)
