"""A public helper refuses tensors that torch would broadcast, and gives their shapes."""

import pytest
import torch
from gymnasium import spaces
from torch import ones

import lightning_rl as rl
from lightning_rl.compiler.graph import Graph
from lightning_rl.specs import Space
from tests.helpers import SMALL, built, trained

BOX, THREE = Space.of(spaces.Box(-1, 1, (1,)), "action"), Space.of(spaces.Discrete(3), "action")
ROW, COLUMN, STEPS, FLAT = ones(4), ones(4, 1), ones(4, 4, 1), ones(4, 4)
ENDS = STEPS.bool(), STEPS.bool()
CHOICE, NORMAL = rl.CategoricalHead(THREE)(ones(4, 3)), rl.GaussianHead(BOX)(COLUMN)
SQUASHED = rl.TanhGaussianHead(BOX)(ones(4, 2))
PERTURBED = rl.DeterministicHead(BOX, rl.Scheduled(0.1, "noise"))(COLUMN)
VALUES = built(rl.DQN(**SMALL), spaces.Discrete(2), spaces.Discrete(3)).actor


@pytest.mark.parametrize(
    ("function", "arguments", "shown"),
    [
        (rl.weighted_mean, (COLUMN, COLUMN), "values [4, 1], weight [4, 1]"),
        (rl.weighted_mean, (COLUMN, ROW), "values [4, 1], weight [4]"),
        (rl.weighted_mean, (ROW, ones(1, 1)), "values [4], weight [1, 1]"),
        (rl.weighted_mean, (ROW.sum(), COLUMN), "values [], weight [4, 1]"),
        (rl.standardize, (COLUMN, COLUMN), "values [4, 1], weight [4, 1]"),
        (rl.clipped_surrogate, (ROW, COLUMN, 0.2), "ratio [4], advantage [4, 1]"),
        (rl.clipped_surrogate, (ROW, ROW, COLUMN), "clip [4, 1]"),
        (rl.value_error, (COLUMN, ROW, ROW, None), "value [4, 1], target [4]"),
        (rl.balanced_kl, (ones(4, 2, 3), ones(2, 3), 1.0), "posterior [4, 2, 3], prior [2, 3]"),
        (rl.gae, (STEPS, FLAT, STEPS, *ENDS, 0.9, 0.9), "value [4, 4],"),
        (rl.gae, (COLUMN, COLUMN, COLUMN, COLUMN.bool(), COLUMN.bool(), 0.9, 0.9), "reward [4, 1]"),
        (rl.vtrace, (STEPS, STEPS, STEPS, *ENDS, FLAT, 0.9, 0.9), "ratio [4, 4]."),
        (rl.lambda_returns, (STEPS, STEPS, FLAT, 0.9), "discount [4, 4]."),
        (rl.lambda_returns, (STEPS, STEPS, STEPS, 0.9, FLAT.bool()), "cut [4, 4]."),
        (rl.TwoHot().encode, (ROW,), "values [4]"),
        (CHOICE.log_prob, (COLUMN.long(),), "action [4, 1]"),
        (CHOICE.log_prob, (ones(1).long(),), "action [1]"),
        (CHOICE.select, (ones(4, 4, 1), ROW.long()), "values [4, 4, 1]"),
        (rl.CategoricalHead(THREE), (ones(4, 3), COLUMN.bool()), "mask [4, 1]"),
        (NORMAL.log_prob, (ROW,), "action [4]"),
        (NORMAL.sample, (ROW,), "noise [4]"),
        (SQUASHED.sample, (ROW,), "noise [4]"),
        (SQUASHED.sample_with_log_prob, (ROW,), "noise [4]"),
        (PERTURBED.sample, (ROW,), "noise [4]"),
        (PERTURBED.shifted, (ROW,), "noise [4]"),
        (VALUES.select, (ones(4, 3, 1), ones(1).long()), "action [1]"),
    ],
)
def test_shapes_that_do_not_pair_are_refused(function, arguments, shown):
    with pytest.raises(rl.RLError, match="shapes") as caught:
        function(*arguments)
    assert shown in str(caught.value)


@pytest.mark.parametrize("head", [rl.Scalar(), rl.Atoms(atoms=4), rl.Quantiles(4), rl.TwoHot(5)], ids=str)
def test_a_critic_heads_shapes(head):
    outputs = ones(2, 4, head.size)
    target = head.target(COLUMN, COLUMN, outputs)
    assert [part.shape for part in head.loss(outputs, target)] == [(2, 4), (4,)]
    for wrong in ((ROW, COLUMN, outputs), (COLUMN, ROW, outputs), (COLUMN, COLUMN, outputs[0])):
        with pytest.raises(rl.RLError, match=r"\.target takes.*shapes"):
            head.target(*wrong)
    for wrong in ((outputs, ROW), (outputs, target[:1]), (outputs[0], target)):
        with pytest.raises(rl.RLError, match=r"\.loss takes.*shapes"):
            head.loss(*wrong)


def test_weights_pair_with_the_last_axes():
    values, weight = torch.tensor([1.0, 3, 5, 1000]), torch.tensor([[1.0], [1], [1], [0]])
    assert rl.weighted_mean(values, weight) == rl.weighted_mean(values, weight[:, 0]) == 9 / 4
    assert rl.weighted_mean(values.expand(3, 4), weight) == 9 / 4
    assert rl.weighted_mean(values.view(2, 2), weight.view(2, 2, 1)) == 9 / 4


def test_a_compiled_function_is_checked_too():
    graph = Graph(lambda given: {("mean",): rl.weighted_mean(given["x",], given["x",])})
    with pytest.raises(rl.RLError, match=r"values \[4, 1\], weight \[4, 1\]"):
        graph({("x",): COLUMN})


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda loss: loss.expand(3), r"scalar.*loss \[3\]"), (lambda loss: loss.item(), "scalar tensor")],
)
def test_a_loss_that_is_no_scalar(change, message):
    class Wrong(rl.PPO):
        def loss(self, batch):
            return change(super().loss(batch)[0]), {}

    with pytest.raises(rl.RLError, match=message):
        trained(Wrong(**SMALL))


def test_a_td_error_that_was_broadcast():
    class Wrong(rl.DQN):
        def loss(self, batch):
            loss, metrics = super().loss(batch)
            return loss, {"td_error": metrics["td_error"] - batch["next", "reward"]}

    with pytest.raises(rl.RLError, match=r"td_error \[16, 16\]"):
        trained(Wrong(**SMALL), priority_alpha=0.5)
