import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from unittest import mock

import pytest
import torch
from support import events, first_event, is_here, python, write_script
from torch.utils.checkpoint import checkpoint

from torchseterr import NumericalError, errstate, geterr, set_default, seterr
from torchseterr._install.lifetime import restoring_default


def outcome():
    try:
        torch.zeros(1, requires_grad=True).sqrt().backward()
    except NumericalError:
        return "raise"
    return "ignore"


def test_threads_never_see_each_others_policy():
    barrier = threading.Barrier(2)

    def work(action):
        with errstate(all=action):
            return {(barrier.wait(), outcome())[1] for _ in range(20)}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, ["raise", "ignore"])) == [{"raise"}, {"ignore"}]


def test_the_default_reaches_new_threads_and_old_pools():
    seen = []
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(outcome).result() == "ignore"
        with restoring_default():
            set_default(all="raise")
            timer = threading.Timer(0, lambda: seen.append(outcome()))
            timer.start()
            timer.join()
            assert (outcome(), seen, pool.submit(outcome).result()) == ("raise", ["raise"], "raise")
        assert pool.submit(outcome).result() == "ignore"


def test_a_task_keeps_the_policy_that_it_was_made_under():
    async def later():
        await asyncio.sleep(0)
        return outcome(), await asyncio.to_thread(outcome)

    async def main():
        with errstate(all="raise"):
            task = asyncio.create_task(later())
        return outcome(), await task

    assert asyncio.run(main()) == ("ignore", ("raise", "raise"))
    with errstate():  # the next change of policy takes the idle mode off
        pass


def test_a_thread_that_runs_a_copied_context():
    seen = []
    with errstate(all="raise"):
        thread = threading.Thread(target=copy_context().run, args=(lambda: seen.append(outcome()),))
        thread.start()
        thread.join()
    assert seen == ["raise"]


def test_a_rerun_leaves_the_random_stream_alone_unless_the_op_draws():
    with errstate(all="raise"), mock.patch("torch.set_rng_state") as rewind:
        torch.full((2, 2), torch.inf).triu(1).sum(1)
    assert not rewind.called


def test_a_held_fault_belongs_to_its_own_task():
    async def faulty():
        held = torch.ones(1) / 0
        await asyncio.sleep(0)
        with pytest.raises(NumericalError):
            held.item()

    async def healthy():
        with errstate():
            return (torch.ones(1) + 1).item()

    async def main():
        with errstate(all="raise", lenient=True):
            results.extend(await asyncio.gather(faulty(), healthy()))

    results = []
    asyncio.run(main())
    assert results == [None, 2]


def test_someone_elses_patch_does_not_lose_ours():
    with errstate():
        with mock.patch(
            "torch.autograd._engine_run_backward", wraps=torch.autograd._engine_run_backward
        ):
            seterr(all="raise")
    assert errstate(all="raise")(outcome)() == "raise"


def test_a_wrapper_that_a_mock_brings_back_is_not_wrapped_again():
    with events() as found:
        with mock.patch(
            "torch.autograd._engine_run_backward", wraps=torch.autograd._engine_run_backward
        ):
            geterr()
        geterr()
        torch.zeros(1, requires_grad=True).sqrt().backward()
    assert len(found) == 1


def test_backward_obeys_its_caller_and_not_its_forward():
    with errstate(all="raise"):
        root = torch.zeros(1, requires_grad=True).sqrt()
    root.backward(retain_graph=True)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(first_event, root.backward).result().phase == "backward"


def test_backward_on_the_engines_own_threads():
    threads = set()

    def nest(x, depth):
        threads.add(threading.get_ident())
        if depth == 0:
            return x.sqrt()  # here
        return checkpoint(nest, x, depth - 1, use_reentrant=True)

    # Past sixty nested passes, the engine hands the work to a thread of its pool.
    event = first_event(lambda: nest(torch.zeros(1, requires_grad=True), 64).backward())
    assert len(threads) > 1
    assert (event.category, event.phase, is_here(event)) == ("divide", "backward", True)


def test_a_process_ends_cleanly_with_checking_still_on(tmp_path):
    script = """
        import threading, torch, torchseterr
        def work():
            torchseterr.seterr(all="raise")
            torch.ones(1, requires_grad=True).exp().backward()
        threads = [threading.Thread(target=work) for _ in range(3)]
        [thread.start() for thread in threads], work()
    """
    result = python(write_script(tmp_path, script))
    assert (result.returncode, result.stderr) == (0, "")
