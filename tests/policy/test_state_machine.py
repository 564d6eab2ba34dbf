"""Scopes, exceptions, generators, threads and other people's modes, in any order."""

import contextvars
import threading

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.overrides import BaseTorchFunctionMode

from torchseterr import NumericalError, errstate, geterr, seterr
from torchseterr._forward.mode import Checker
from torchseterr._torch_private import function_modes

ACTIONS = st.sampled_from(["ignore", "raise"])


def behaviour():
    try:
        torch.ones(1) / 0
    except NumericalError:
        return "raise"
    return "ignore"


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.base = "ignore"
        self.scopes = []  # [how to end it, its action], outermost first
        self.others = []

    @rule(action=ACTIONS)
    def set(self, action):
        seterr(divide=action)
        if self.scopes:
            self.scopes[-1][1] = action
        else:
            self.base = action

    @rule(action=ACTIONS)
    def suspend_a_generator_inside_a_scope(self, action):
        def generate():
            with errstate(divide=action):
                yield

        generator = generate()
        next(generator)
        self.scopes.append([generator, action])

    @precondition(lambda self: self.scopes)
    @rule(position=st.integers(0, 9), by_exception=st.booleans())
    def end_any_scope(self, position, by_exception):
        generator, _ = self.scopes.pop(position % len(self.scopes))
        with pytest.raises(KeyError if by_exception else StopIteration):
            generator.throw(KeyError()) if by_exception else next(generator)

    @rule(device=st.booleans())
    def enter_another_mode(self, device):
        mode = torch.device("cpu") if device and not self.others else BaseTorchFunctionMode()
        mode.__enter__()
        self.others.append(mode)

    @precondition(lambda self: self.others)
    @rule()
    def leave_another_mode(self):
        self.others.pop().__exit__(None, None, None)

    @rule(action=ACTIONS)
    def run_a_thread_that_never_restores(self, action):
        seen = []
        thread = threading.Thread(
            target=lambda: seen.extend([behaviour(), seterr(divide=action), behaviour()])
        )
        thread.start()
        thread.join()
        assert seen[::2] == ["ignore", action]

    @rule(action=ACTIONS)
    def change_a_copy_of_the_context(self, action):
        def change():
            seterr(divide=action)
            return behaviour()

        assert contextvars.copy_context().run(change) == action

    @invariant()
    def the_policy_is_the_expected_one(self):
        expected = self.scopes[-1][1] if self.scopes else self.base
        assert behaviour() == expected
        assert geterr()["divide"] == expected
        ours = [mode for mode in function_modes() if isinstance(mode, Checker)]
        assert len(ours) <= 1
        assert len(function_modes()) - len(ours) == len(self.others)

    def teardown(self):
        while self.scopes:
            self.scopes.pop()[0].close()
        seterr(all="ignore")
        while self.others:
            self.leave_another_mode()
        assert function_modes() == []


def test_the_policy_is_right_and_the_stack_ends_clean():
    run_state_machine_as_test(Machine, settings=settings(stateful_step_count=25))
