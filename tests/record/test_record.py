import json
import os
import re
import shutil
import subprocess
import sys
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
    assert rows == [["1", "3", "nan", "forward"], ["2", "4", "divide", "forward"]]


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
    assert (stored["format"], stored["version"], stored["total"]) == ("torchseterr record", 2, 1098)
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


class Norm(nn.Module):
    def __init__(self, widens):
        super().__init__()
        self.widens = widens

    def forward(self, x):
        x = x.float() if self.widens else x + 0
        return x * x.square().mean(-1, keepdim=True).rsqrt()


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def shown_rows(recording, tmp_path):
    recording.save(tmp_path / "page.html")
    html = (
        (tmp_path / "page.html").read_text().partition("<h2>Headroom")[2].partition("<details>")[0]
    )
    return " ".join(Page(html).text.split()), re.findall(r"<td><code>(.*?)</code>", html)


def test_ranges_see_inside_a_module_and_show_each_culprit_once(tmp_path):
    huge = nn.Linear(4, 4)
    nn.init.constant_(huge.weight, 1e6)
    model = nn.Sequential(
        Residual(Norm(True)), Residual(Norm(False)), Residual(huge), Residual(nn.Identity())
    )
    with record(ranges=True) as recording:
        model(torch.full((4,), 500.0))
        assert recording.ranges["1.0"].peak == 501**2
    text, rows = shown_rows(recording, tmp_path)
    assert "2 of 6 modules would overflow" in text and "2 more only pass" in text
    assert rows == ["1.0", "2.0", "1", "0"]


def test_after_a_divergence_what_grew_comes_first(tmp_path):
    model = nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.Linear(1, 1))
    nn.init.constant_(model[0].weight, 1e5)
    with record(ranges=True) as recording, torch.no_grad():
        for step in range(300):
            model[2].weight.mul_(2 if step > 100 else 1)
            model(torch.ones(1))
    text, rows = shown_rows(recording, tmp_path)
    assert "grown tenfold" in text and rows[0] == "2"


def test_a_notebook_names_its_cells_and_shows_tables(tmp_path):
    from jupyter_client import KernelManager

    manager = KernelManager(
        transport="ipc" if os.name == "posix" else "tcp",
        ip=str(tmp_path / "k") if os.name == "posix" else "127.0.0.1",
    )
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel()
    client, shown = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for cell in (
            "import torch, torchseterr",
            "with torchseterr.record() as recording:\n    torch.zeros(1).log()",
            "recording.summary()",
            "recording",
        ):
            client.execute_interactive(
                cell,
                timeout=60,
                output_hook=lambda message: shown.append(message["content"].get("data")),
            )
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    table, page = (data["text/html"] for data in shown if data)
    assert table.startswith("<table>") and "<td>Cell In[2]:2" in table
    assert page.startswith("<iframe") and "log in &amp;lt;cell&amp;gt;" in page
