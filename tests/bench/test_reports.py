"""Stored results: their format, the report, and the comparison."""

import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from typer.testing import CliRunner

from tilebridge.bench import plots, results, tables
from tilebridge.bench.contenders import BRIDGED, OURS
from tilebridge.bench.results import Result, Timing
from tilebridge.cli.bench import app
from tilebridge.core.errors import ArgumentError

CARD = {"device": "Card", "target": "cuda:sm_90a", "execution": "hardware", "sizes": "full"}
SIMULATOR = {"device": "a simulator", "target": "sim:hip:gfx942", "execution": "simulated", "sizes": "quick"}
NASTY = "<script>a|b *c* [d](e) $\\f$ &amp; `g`"


def result(name, ours, *peers, machine=CARD, **fields):
    timings = [Timing(OURS, {}, list(ours)), *(Timing(f"peer{at}", {}, [each]) for at, each in enumerate(peers))]
    return Result(name, best=timings, machine=machine, **fields)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Each list among the arguments is saved, and stands for its file."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        words = [each if isinstance(each, str) else f"{at}.json" for at, each in enumerate(arguments)]
        for word, each in zip(words, arguments, strict=True):
            if isinstance(each, list):
                results.save(tmp_path / word, each)
        return CliRunner().invoke(app, words, catch_exceptions=False)

    return command


def test_the_table_starts_with_failures_and_then_the_worst_ratio():
    both = result("win", [1], 2)
    both.best.append(Timing(BRIDGED, {}, [2.5]))
    rows = tables.grid([both, result("loss", [2], 8, 1), Result("broken", error="fault")]).rows
    expected = [["broken (FAILED)", ""], ["loss", "0.50x"], ["win [Triton source]", "0.80x"], ["win", "2.00x"]]
    assert [row[:2] for row in rows] == expected


def test_results_come_back_whole(tmp_path):
    found = [result("a", [1, 2], 3, flops=5, series="s", peak_flops=7), result("b", [], machine=SIMULATOR)]
    found[1].tried = [Timing(OURS, {"tile": (1, 2), "dtype": float}, error="e", remark="r", static={"threads": 32})]
    results.save(tmp_path / "out.json", found)
    assert results.load(tmp_path / "out.json") == found


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_format_1_opens(tmp_path, encoding):
    best = [{"contender": "tilebridge", "config": {}, "seconds": [2.0]}, {"contender": "cuBLAS", "seconds": [3.0]}]
    document = {"format": 1, "machine": {"device": "Cård"}, "results": [{"name": "gemm", "best": best, "later": 1}]}
    (tmp_path / "old.json").write_text(json.dumps(document, ensure_ascii=False), encoding=encoding)
    [found] = results.load(tmp_path / "old.json")
    assert (found.machine, found.ratios) == ({"device": "Cård"}, {"cuBLAS": 1.5})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "has format 2"),
        ('{"format": 1, "machine": {}, "results": [{"name"', "holds no results"),
        ('{"benchmarks": []}', "holds no results"),
        ("[" * 100000, "holds no results"),
        ('{"format": 1, "machine": {}, "results": [{"name": 3}]}', "name is a int"),
        (
            '{"format": 1, "machine": {}, "results": [{"name": "a", "best": [{"contender": "b", "seconds": [0]}]}]}',
            "time",
        ),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "bad.json").write_text(text)
    with pytest.raises(ArgumentError, match=f"bad.json.*{message}"):
        results.load(tmp_path / "bad.json")


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_merges_machines_needs_no_other_file_and_keeps_text_as_text(command, tmp_path):
    card = [result(f"size-{n}", [n, 1.2 * n], 2 * n, bytes=n * 1e9, series=NASTY, peak_bytes=2e9) for n in (1, 2)]
    card += [result(NASTY, [1], 2), Result("broken", error=NASTY, machine=CARD)]
    simulated = result("size-1", [], machine=SIMULATOR)
    simulated.best[0].static = {"registers": 77}
    assert command("report", card, [simulated], "-o", "page.html", "-o", "table.md").exit_code == 0
    page = Page((tmp_path / "page.html").read_text())
    assert "script" not in page.tags
    images = [link for link in page.links if not link.startswith("#")]
    assert len(images) == 3
    for image in images:
        ElementTree.fromstring(base64.b64decode(image.removeprefix("data:image/svg+xml;base64,")))
    assert {NASTY, "45%", "1.82x", "77", "cuda:sm_90a on Card"} <= set(page.texts)
    section = page.texts[len(page.texts) - page.texts[::-1].index("sim:hip:gfx942, simulated, quick sizes") :]
    assert not any(re.search(r"\d (s|ms|us)\b", text) for text in section)
    assert NASTY in Page(MarkdownIt("js-default").render((tmp_path / "table.md").read_text())).texts


def test_a_bar_ends_at_its_ratio_and_its_whisker_at_the_extremes():
    [axes] = plots.ratio_bars(results.runs([[result("a", [1, 2, 4], 1, 6)]])).axes
    assert [bar.get_x() + bar.get_width() for bar in axes.patches] == [0.5, 3]
    assert [list(line.get_xdata()) for line in axes.lines[:2]] == [[0.25, 1], [1.5, 6]]


def test_the_plot_is_written_alone_and_can_be_filtered(command, tmp_path):
    found = [result("a", [1], 2), result("untimed", [])]
    assert command("report", found, "-o", "plot.png").exit_code == 0
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(ArgumentError, match="nothing to plot"):
        command("report", found, "-k", "untimed", "-o", "plot.svg")
    with pytest.raises(ArgumentError, match="does not end in"):
        command("report", found, "-o", "1.json")


STEADY = [0.99, 1, 1, 1, 1.01]


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        (STEADY, [1.02] * 5, "same"),
        (STEADY, [1.1] * 5, "SLOWER"),
        (STEADY, [0.9] * 5, "faster"),
        ([0.8, 0.9, 1, 1.1, 1.2], [0.9, 1, 1.1, 1.2, 1.3], "noisy"),
        ([1, 1, 1, 1, 9], [0.9, 1.5, 1.5, 1.5, 1.5], "SLOWER"),
        ([1], [2], "SLOWER"),
    ],
)
def test_compare_fails_only_beyond_the_noise(command, old, new, verdict):
    outcome = command("compare", [result("a", old)], [result("a", new)])
    assert (outcome.output.splitlines()[1].split()[1], outcome.exit_code) == (verdict, verdict.isupper())


def test_compare_minds_new_failures_and_spills_but_not_missing_workloads(command):
    old, broken = [result("a", STEADY), result("b", STEADY)], Result("a", error="hang", machine=CARD)
    assert command("compare", old, old[:1]).exit_code == 0
    assert command("compare", old, [broken]).exit_code == 1
    assert command("compare", [broken], [broken]).exit_code == 0
    lean, fat = (result("a", [], machine=SIMULATOR) for _ in range(2))
    lean.best[0].static, fat.best[0].static = {"spilled_bytes": 0}, {"spilled_bytes": 64}
    assert [command("compare", *pair).exit_code for pair in (([lean], [fat]), ([fat], [lean]))] == [1, 0]
    with pytest.raises(ArgumentError, match="no workload in common"):
        command("compare", old, [lean])


def test_files_of_one_machine_join_unless_they_repeat_a_workload():
    found = results.runs([[result("a", [1])], [result("b", [1])], [result("a", [2])]])
    assert [[each.name for each in run.results] for run in found] == [["a", "b"], ["a"]]


def test_compare_sees_each_of_the_results_that_share_a_name(command):
    old = [result("a", [1], bytes=8), result("a", [1], bytes=8), result("a", [2], bytes=16)]
    for at in range(3):
        new = [result("a", [10], bytes=each.bytes) if each is old[at] else each for each in old]
        assert "Regressions: 1 of 3" in command("compare", old, new).output
    assert "Regressions: 0 of 1; 2 not run" in command("compare", old, old[2:]).output


def test_control_characters_in_a_file_are_shown_as_escapes(tmp_path):
    results.save(tmp_path / "run.json", [result("a\x1b\0", [1])])
    assert results.load(tmp_path / "run.json")[0].name == r"a\x1b\x00"
