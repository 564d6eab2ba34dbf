"""The variable, and DataLoader workers."""

import pytest
from support import python, write_script

FAULT = "import torch; print(torch.zeros(1).log())"


def test_the_variable_needs_no_change_to_the_program():
    assert (
        python("-c", FAULT).stdout
        == python("-c", FAULT, TORCHSETERR=" 0").stdout
        == "tensor([-inf])\n"
    )
    result = python("-c", FAULT, TORCHSETERR=" Raise ")
    assert result.returncode == 1
    assert (
        "torchseterr.NumericalError: divide by zero encountered in torch.Tensor.log"
        in result.stderr
    )


def test_the_variable_survives_our_being_imported_first_and_reaches_threads():
    code = (
        "from torchseterr import geterr; import threading, torch; "
        "threading.Thread(target=lambda: torch.zeros(1).log()).start(); print(geterr()['divide'])"
    )
    result = python("-c", code, TORCHSETERR="inf=warn")
    assert result.stdout == "warn\n"
    assert "NumericalWarning: divide by zero" in result.stderr


def test_a_bad_value_is_named():
    result = python("-c", "import torch", TORCHSETERR="nan=rase")
    assert result.stderr.startswith("TORCHSETERR: 'rase' is not an action")
    assert result.returncode == 1


def test_a_fault_that_is_still_held_at_exit_is_reported_and_no_output_is_lost(tmp_path):
    code = """if True:
        import ctypes, torch
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"text", ctypes.c_void_p(libc.fopen(b"kept", b"w")))
        held = torch.ones(1) / 0
    """
    result = python("-c", code, cwd=tmp_path, TORCHSETERR="raise,lenient")
    assert (tmp_path / "kept").read_text() == "text"
    assert result.stderr.startswith("torchseterr.NumericalError: divide by zero")


def test_unset_it_imports_nothing_more():
    code = "import sys, torch; print(sorted(name for name in sys.modules if 'torchseterr' in name))"
    assert python("-c", code).stdout == "['torchseterr', 'torchseterr._autoload']\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_follow_the_thread_that_made_them(tmp_path, method):
    script = f"""
        import torch, torchseterr

        class Data(torch.utils.data.Dataset):
            def __len__(self):
                return 2

            def __getitem__(self, index):
                allowed = torch.ones(1) / 0
                return torch.tensor(1.0 - index).log()

        def load(**settings):
            loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="{method}")
            with torchseterr.errstate(**settings):
                for batch in loader:
                    print(batch.tolist())

        if __name__ == "__main__":
            load()
            try:
                load(all="raise", allow=[torch.div], deferred=True)
            except torchseterr.NumericalError as error:
                print(error)
    """
    output = python(write_script(tmp_path, script)).stdout
    assert output.startswith("[0.0]\n[-inf]\n[0.0]\n")
    assert "at      script.py:10   return torch.tensor(1.0 - index).log()" in output
