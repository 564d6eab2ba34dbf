"""Accepting intended faults: the report's row, comments, files of entries, and the action `debug`."""

import json
import linecache
import runpy
import sys

import pytest
import torch
from support import events, first_event, python, write_script

from torchseterr import errstate, geterrallow

SOURCE = """
    class Prior:
        def forward(self, p):
            return p.log(), 1 / p
    class Other:
        def forward(self, p):
            return p.log()
"""


def test_the_accept_row_names_one_op_and_category_in_one_function_of_one_file(tmp_path):
    (tmp_path / ".git").mkdir(), (tmp_path / "deep").mkdir()
    zero, first = torch.zeros(1), runpy.run_path(write_script(tmp_path, SOURCE, "utils.py"))
    event = first_event(lambda: first["Prior"]().forward(zero))
    assert str(event).endswith('errstate(allow=["log in utils.py:Prior.forward [divide]"])')
    linecache.clearcache()
    moved = runpy.run_path(write_script(tmp_path, "\n\n" + SOURCE, "utils.py"))
    namesake = runpy.run_path(write_script(tmp_path / "deep", SOURCE, "utils.py"))
    with events(allow=[event.entry]) as found:
        moved["Prior"]().forward(zero), moved["Prior"]().forward(zero - 1)
        moved["Other"]().forward(zero), namesake["Prior"]().forward(zero)
    assert [each.entry for each in found] == [
        "div in utils.py:Prior.forward [divide]",
        "log in utils.py:Prior.forward [invalid]",
        "log in utils.py:Other.forward [divide]",
        "log in deep/utils.py:Prior.forward [divide]",
        "div in deep/utils.py:Prior.forward [divide]",
    ]


def test_every_faulty_program_is_silent_once_its_faults_are_accepted():
    from faulty import FAULTY

    for fault in FAULTY:
        with events() as found:
            torch.manual_seed(0), fault.program()
        with events(allow=[event.entry for event in found]) as again:
            torch.manual_seed(0), fault.program()
        assert not again, fault.program.__name__


def test_a_comment_accepts_its_statement_and_that_statements_backward():
    x = torch.zeros(1, requires_grad=True)
    with events() as found:
        x.log()  # torchseterr: ignore
        (x - 1).log()  # torchseterr: ignore[divide]
        root = x.sqrt()  # TorchSetErr : ignore[ over, DIVIDE ]  # fmt: skip
        torch.div(
            1,
            x,  # torchseterr: ignore[inf]
        )
        "# torchseterr: ignore", x.reciprocal()
        root.backward()
    assert [(event.op, event.category) for event in found] == [
        ("torch.Tensor.log", "invalid"),
        ("torch.Tensor.reciprocal", "divide"),
    ]


def test_a_file_of_entries(tmp_path):
    path = tmp_path / "accepted.txt"
    path.write_bytes(
        b"\xef\xbb\xbf# why\r\n\r\n  log [Divide, over]  # more\r\nclass Linear\r\nblock.[01]\r\n"
    )
    with errstate(all="raise", allow=f"@{path}"):
        assert list(geterrallow()) == ["log", "class Linear", "block.[01]"]
        assert geterrallow()["log"] == ("divide", "over")
        torch.zeros(1).log(), torch.nn.Linear(1, 1)(torch.tensor([torch.nan]))
    path.write_text("log\n\nexp [overflow]\n")
    with pytest.raises(ValueError, match="line 3: 'overflow' is not a category"):
        errstate(allow=f"@{path}")
    with pytest.raises(ValueError, match="cannot be read"):
        errstate(allow=f"@{tmp_path / 'none'}")


OLD_CODE = """
    import torch
    def prior(p):
        return p.log()
    def test_all():
        prior(torch.zeros(2)), torch.tensor([99], dtype=torch.int8) * 3
"""


@pytest.mark.parametrize("tool", ["run", "pytest"])
def test_what_is_accepted_passes_what_is_new_fails_and_what_is_unused_is_listed(tmp_path, tool):
    def run(source, policy, accept=False):
        write_script(
            tmp_path, source + ("    test_all()\n" if tool == "run" else ""), "test_old.py"
        )
        if tool == "run":
            return python(
                "-m",
                "torchseterr",
                "run",
                "--policy",
                policy,
                *["--accept", "ok.txt"] * accept,
                "test_old.py",
                cwd=tmp_path,
            )
        return python(
            "-m",
            "pytest",
            f"--torchseterr={policy}",
            *["--torchseterr-accept=ok.txt"] * accept,
            cwd=tmp_path,
        )

    (tmp_path / "ok.txt").write_text("# Ours.\n\n# misspelt\nlgo")
    assert run(OLD_CODE, "raise", accept=True).returncode == 0
    assert (tmp_path / "ok.txt").read_text().splitlines() == [
        "# Ours.", "", "# misspelt", "lgo", "log in test_old.py:prior [divide]", "mul in test_old.py:test_all [over]",
    ]  # fmt: skip
    again = run("\n\n" + OLD_CODE + "        prior(-torch.ones(1))\n", "raise,allow=@ok.txt")
    output = again.stdout + again.stderr
    assert again.returncode == 1 and "invalid value" in output
    assert "allowed nothing:\n  lgo\n" in output and "  mul in" not in output


def test_each_rank_writes_its_own_report_and_a_bad_path_fails_first(tmp_path):
    script = write_script(tmp_path, "import torch; print('ran'); torch.zeros(1).log()")
    command = ("-m", "torchseterr", "run", "--policy", "warn", "--report")
    python(*command, "out.json", script, cwd=tmp_path, RANK="1", WORLD_SIZE="2")
    assert json.loads((tmp_path / "out-rank1.json").read_text())["total"] == 1
    (tmp_path / "folder.html").mkdir()
    refused = python(*command, "folder.html", script, cwd=tmp_path)
    assert (refused.returncode, refused.stdout) == (2, "") and "cannot be written" in refused.stderr


def update():
    weight = torch.nn.Parameter(torch.ones(1))
    weight.grad = torch.full((1,), 2.0**100)
    torch.optim.Adam([weight]).step()


@pytest.mark.parametrize(
    ("program", "name", "value"),
    [
        (lambda: torch.ones(1) / torch.zeros(1), "other", 0),
        (lambda: torch.zeros(1, requires_grad=True).sqrt().backward(), "grad", 1),
        (update, "grad", 2.0**100),
    ],
    ids=["forward", "backward", "optimizer"],
)
def test_debug_prints_the_report_and_stops_with_the_operands(
    program, name, value, monkeypatch, capsys
):
    seen = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: seen.append(dict(sys._getframe(1).f_locals)))
    with errstate(all="debug"):
        program()
    (scope,) = seen
    assert scope["operands"][name].item() == value
    assert capsys.readouterr().err == f"{scope['event']}\n"
