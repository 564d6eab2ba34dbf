import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

from torchseterr import Event, errstate, record

HOSTILE = "<img src=x onerror=alert(1)><script>document_title='run'</script>"


def training(steps, **options):
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(1, 1))
    model.add_module("tail", nn.Tanh())
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with errstate(all="raise"), record(**options) as recording:
        for step in range(steps):
            model(torch.tensor([1e4 * step if step != 2 else torch.nan]))  # </pre><b>bold</b>
            torch.tensor(float(step < 3)).log()
            optimizer.step()
    return recording


def test_events_and_summary():
    recording = training(5)
    assert [event.category for event in recording.events] == ["nan", "divide", "divide"]
    rows = [line.split()[:4] for line in recording.summary().splitlines()[1:]]
    assert rows == [["1", "2", "nan", "forward"], ["2", "3", "divide", "forward"]]


def test_only_the_named_categories():
    with errstate(all="raise"), record("inf", "under") as recording:
        torch.tensor([-1.0, 0.0]).log(), torch.tensor(-200.0).exp()
    assert [event.category for event in recording.events] == ["divide", "under"]
    with pytest.raises(ValueError, match="'overflow' is not a category"):
        record("overflow")


def test_json_is_strict_and_whole_and_a_long_run_is_bounded(tmp_path):
    recording = training(1100, ranges=True)
    recording.save(tmp_path / "events.json")
    stored = json.loads((tmp_path / "events.json").read_text(), parse_constant=pytest.fail)
    assert (stored["format"], stored["version"], stored["total"]) == ("torchseterr record", 1, 1098)
    assert list(map(Event.from_dict, stored["events"])) == recording.events
    assert (len(recording.events), stored["sites"][1]["count"]) == (1000, 1097)
    linear, tail = stored["ranges"]["modules"][:2]
    assert (stored["ranges"]["steps_per_bucket"], len(linear["peaks"])) == (16, 69)
    assert linear["peaks"][0] == [0, None]
    assert (tail["module"], tail["peaks"][-1]) == ("tail", [68, 1.0])
    with pytest.raises(ValueError, match="must end in .html or .json"):
        recording.save(tmp_path / "events.txt")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_in_a_browser(tmp_path):
    training(40, ranges=True).save(tmp_path / "report.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync dump-dom".split()
    flags += [f"user-data-dir={tmp_path / 'profile'}"] + ["no-sandbox"] * (
        hasattr(os, "geteuid") and os.geteuid() == 0
    )
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "report.html").as_uri()]
    page = Page(
        subprocess.run(command, capture_output=True, text=True, timeout=60, check=True).stdout
    )
    assert {"svg", "rect", "mark"} <= page.tags
    assert not {"img", "script", "b", "link"} & page.tags
    assert not {"src", "href", "onerror"} & page.attributes
    assert HOSTILE in page.text
    assert "# </pre><b>bold</b>" in page.text
    assert (
        page.text.index("First fault")
        < page.text.index("Events by site")
        < page.text.index("Headroom")
    )
