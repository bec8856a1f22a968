"""`epochs: auto`: cycles that end in a finished model, for as long as the validation loss falls."""

import pytest

from stages.core.train import schedule
from stages.core.train.history import Entry
from stages.core.train.settings import MOST_CYCLES, Finetune


def run(count, loss_at, done=0, **settings):
    plan = schedule.make(count, Finetune(**settings), 0, None, slice(None))
    history = [
        Entry("validation", s, 0, {"loss": loss_at(s)})
        for s in range(0, done + 1, plan.between_checks)
    ]
    steps = []
    for step in plan.steps(done, history):
        steps.append(step)
        if step.validates:
            history.append(
                Entry("validation", step.number, step.epoch, {"loss": loss_at(step.number)})
            )
    return steps


@pytest.mark.parametrize(
    ("loss_at", "epochs"),
    [
        (lambda step: 3.0, 1),
        (lambda step: abs(step - 100) / 100, 3),
        (lambda step: 3 - 1e-5 * step, 1),
        (lambda step: 3 - 1e-3 * step, MOST_CYCLES),
    ],
)
def test_it_ends_after_the_first_cycle_that_gains_nothing_or_at_the_limit(loss_at, epochs):
    steps = run(395, loss_at)
    assert len(steps) == 50 * epochs and run(395, loss_at, done=37) == steps[37:]
    assert run(395, loss_at, done=len(steps)) == []
    assert sorted(index for step in steps[-50:] for index in step.indices) == list(range(395))


def test_no_step_depends_on_where_the_end_will_be():
    long, one = run(400, lambda step: -step), run(400, lambda _: 0, epochs=1)
    assert long[:50] == one and max(step.factor for step in one) == 1
    assert all(step.factor < 0.03 for step in long if step.validates)


def test_a_small_set_takes_several_epochs_for_a_cycle():
    steps = run(20, lambda _: 1.0)
    assert [(step.number, step.epoch) for step in steps if step.validates] == [
        (9 * n, 3 * n) for n in range(1, 5)
    ]
