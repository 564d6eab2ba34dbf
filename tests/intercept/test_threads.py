import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from support import first_event, is_here, python, write_script
from torch.utils.checkpoint import checkpoint

from torchseterr import NumericalError, errstate, set_default
from torchseterr._intercept.install import restoring_default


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
