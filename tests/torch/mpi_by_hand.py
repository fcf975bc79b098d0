"""Gradients that no backward pass made are averaged too, and those of a pass only once."""

import pytest
import torch
from harness import WIDTH, outcome, same_as_reference, sgd
from torch import nn

RANKS = (3,)
JOB = "torch"


def set_by_hand(run, model, ranks=(0, 1, 2), sparse=False):
    for param in model.parameters():
        grad = run.batch(*param.shape)
        param.grad = None if run.rank not in ranks else grad.to_sparse(1) if sparse else grad


@pytest.mark.parametrize("ranks", [(0, 1, 2), (1,), ()], ids=str)
@pytest.mark.parametrize("order", [1, -1])
@same_as_reference
def test_after_another_optimizers_backward_pass(run, ranks, order):
    (model, usual), (other, by_hand) = run.start(), run.start()
    for _ in run.steps():
        usual.zero_grad()
        by_hand.zero_grad()
        run.loss(model).backward()
        set_by_hand(run, other, ranks)
        for optimizer in (usual, by_hand)[::order]:
            optimizer.step()


@pytest.mark.parametrize("sparse", [False, True])
@same_as_reference
def test_over_gradients_that_were_there_during_another_optimizers_pass(run, sparse):
    model, usual = run.start()
    table, by_hand = run.start(nn.Embedding(5, WIDTH), lambda net: sgd(net, weight_decay=0))
    for _ in run.train(usual, model):
        set_by_hand(run, table, sparse=sparse)
        by_hand.step()


@same_as_reference
def test_before_a_pass_that_reaches_only_other_parameters(run):
    model, optimizer = run.start()
    for _ in run.steps():
        optimizer.zero_grad()
        set_by_hand(run, model[0])
        run.loss(model[2:]).backward()
        run.note(model[0].weight.grad)
        optimizer.step()


@same_as_reference
def test_with_two_optimizers_that_share_parameters(run):
    model, whole = run.start()
    part = run.wrap(sgd(model[0]), model)
    for _ in run.steps():
        for layers, optimizer in ((model[0], part), (model, whole)):
            set_by_hand(run, layers)
            optimizer.step()


@pytest.mark.parametrize("sparse", [False, True])
def test_another_optimizers_pass_does_not_shrink_a_mean_inside_join(sparse):
    def script(run):
        table, _optimizer = run.start(nn.Embedding(1, 1, sparse=sparse))
        model, other = run.start()
        with other.join():
            if run.rank == 0:
                table(run.tokens(1, 1)).sum().backward()
                run.fit(other, model, 1)
                run.note(table.weight.grad)

    for [grad] in outcome(script)["notes"]:
        torch.testing.assert_close(grad.item(), 1 / 3)
