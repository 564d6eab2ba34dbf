import json
import sysconfig
from pathlib import Path

import pytest
from support import python, write_script

COMMAND = Path(sysconfig.get_path("scripts")) / "torchseterr"
SHOW = "import os, sys; print(__name__, sys.argv[1:], os.environ['TORCHSETERR'], 'torch' in sys.modules); sys.exit(7)"


@pytest.mark.parametrize("launcher", [[COMMAND], ["-m", "torchseterr"]], ids=["script", "module"])
@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"]], ids=["script", "module"])
def test_the_program_sees_its_own_arguments_and_sets_the_status(tmp_path, launcher, target):
    write_script(tmp_path, SHOW, "show.py")
    result = python(*launcher, "run", *target, "--policy", "x", "-m", "--", "y", cwd=tmp_path)
    assert result.stdout == "__main__ ['--policy', 'x', '-m', '--', 'y'] raise False\n"
    assert result.returncode == 7


def test_a_fault_ends_the_script_and_is_in_the_report(tmp_path):
    write_script(tmp_path, "import torch\nvalue = torch.zeros(1)", "sibling.py")
    script = write_script(tmp_path, "import os, sibling\nos.chdir('..')\nsibling.value.log()")
    result = python(COMMAND, "run", "--report", "out/Events.JSON", script, cwd=tmp_path)
    assert result.returncode == 1
    assert result.stderr.splitlines()[1] == f'  File "{script}", line 3, in <module>'
    assert json.loads((tmp_path / "out/Events.JSON").read_text())["events"][0]["lineno"] == 3


def test_child_processes_get_the_policy(tmp_path):
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', 'import torch; torch.zeros(1).log()'])"
    result = python(COMMAND, "run", "--policy", "Inf = print", write_script(tmp_path, script))
    assert result.returncode == 0
    assert result.stderr.startswith("divide by zero encountered")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run"], "give a script"),
        (["run", "absent.py"], "there is no script absent.py"),
        (["run", "--policy", "rase", "show.py"], "cannot read 'rase'"),
        (["run", "--report", "report.txt", "show.py"], "must end in .html or .json"),
        (["run", "--ranges", "show.py"], "--ranges needs --report"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(tmp_path, arguments, words):
    write_script(tmp_path, SHOW, "show.py")
    result = python(COMMAND, *arguments, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr
