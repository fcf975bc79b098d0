"""Our Trainer against Hugging Face's own, which uses DDP."""

import functools

import pytest
import torch
import transformers
from trainers.checks import Lag, assert_no_needless_wait, forbid_ddp, forbid_stock_clip

import bytesched
from bytesched.torch.session import session
from bytesched.torch.transformers import Seq2SeqTrainer, Trainer

JOB = "trainers"
ROWS, SYMBOLS = 48, 64
pytestmark = pytest.mark.filterwarnings("ignore")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def dataset():
    """Rows with more or fewer labels, so that the count of tokens over the ranks matters."""
    rows = torch.randint(SYMBOLS, (ROWS, 8), generator=torch.Generator().manual_seed(1))
    return [
        {"input_ids": row, "labels": row.masked_fill(torch.arange(8) > 2 + k % 5, -100)}
        for k, row in enumerate(rows)
    ]


def gpt2(dtype=torch.float64):
    """With dropout, and an embedding that is tied to the head."""
    torch.manual_seed(bytesched.rank())  # the trainer must copy rank 0's weights
    sizes = {"vocab_size": SYMBOLS, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, lag = transformers.GPT2LMHeadModel(config).to(dtype), Lag()
    model.lm_head.register_forward_hook(lambda module, args, output: lag(output))
    return model


def make(kind, folder, model=None, **options):
    defaults = {"num_train_epochs": 2, "per_device_train_batch_size": 4, "learning_rate": 0.01}
    defaults |= {"weight_decay": 0.1, "logging_steps": 2, "save_strategy": "no"}
    defaults["use_cpu"] = bytesched.device().type == "cpu"
    args = transformers.Seq2SeqTrainingArguments(folder, disable_tqdm=True, **defaults | options)
    return kind(model or gpt2(), args, train_dataset=dataset(), eval_dataset=dataset())


def assert_same(ours, theirs, tolerance=1e-7):
    close = {"atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), **close)
    for key in ("loss", "grad_norm", "learning_rate", "eval_loss"):
        logs = ([log[key] for log in t.state.log_history if key in log] for t in (ours, theirs))
        assert next(logs) == pytest.approx(next(logs), rel=1e-5 + tolerance)


@pytest.fixture
def both(mpi_tmp_path, monkeypatch):
    """Trains under DDP and under bytesched, compares, and returns the latter's trainer."""

    def run(model=gpt2, kind=Trainer, tolerance=1e-7, **options):
        theirs = make(transformers.Trainer, mpi_tmp_path, model(), **options)
        theirs.train()
        assert type(theirs.model_wrapped) is torch.nn.parallel.DistributedDataParallel
        forbid_ddp(monkeypatch)
        forbid_stock_clip(monkeypatch)
        ours = make(kind, mpi_tmp_path, model(), **options)
        ours.train()
        assert_same(ours, theirs, tolerance)
        return ours

    return run


@pytest.mark.parametrize("max_grad_norm", [0, 0.5])
def test_training_matches_ddp(both, max_grad_norm):
    trainer = both(max_grad_norm=max_grad_norm, eval_strategy="epoch")
    [stats] = trainer.optimizer_stats()
    assert stats["steps"] == 2 * ROWS // (4 * 2)
    assert_no_needless_wait(stats, overlaps=False)


def test_sharded_state_stays_readable_after_training(both):
    trainer = both(kind=functools.partial(Trainer, settings={"shard_optimizer": True}))
    for state in trainer.optimizer.state_dict()["state"].values():
        assert state["step"] == trainer.state.global_step and state["exp_avg"].any()
    trainer.train()
    bytesched.barrier()


def test_accumulation_sends_once_a_step(both):
    before = session().rounds
    trainer = both(gradient_accumulation_steps=4)
    assert session().rounds - before == trainer.state.global_step == 4


def test_frozen_layers_and_seq2seq(both):
    def partly_frozen():
        model = gpt2()
        model.transformer.h[0].mlp.requires_grad_(False)
        return model

    both(partly_frozen, Seq2SeqTrainer)


def test_bf16_autocast(both):
    both(lambda: gpt2(torch.float32), tolerance=1e-3, bf16=True, optim="sgd")


def test_rank_0_alone_logs_and_saves(tmp_path, capsys):
    # Without `use_cpu`, Hugging Face's own Trainer would take every rank for rank 0.
    trainer = make(Trainer, tmp_path, save_strategy="epoch", use_cpu=False, num_train_epochs=1)
    trainer.train()
    assert trainer.state.global_step == ROWS // (4 * 2)
    written = {path.name for path in tmp_path.rglob("*.*")}  # each rank has its own tmp_path
    if bytesched.rank() == 0:
        assert written >= {"model.safetensors", "optimizer.pt", "trainer_state.json"}
    else:
        assert written == {"rng_state_1.pth"}
    assert ("grad_norm" in capsys.readouterr().out) == (bytesched.rank() == 0)


@pytest.mark.parametrize("kind", [Trainer, transformers.Trainer], ids=["ours", "theirs"])
def test_either_trainer_resumes_in_mid_epoch(mpi_tmp_path, kind):
    whole = make(Trainer, mpi_tmp_path, save_strategy="steps", save_steps=8)
    whole.train()
    resumed = make(kind, mpi_tmp_path)
    resumed.train(resume_from_checkpoint=str(mpi_tmp_path / "checkpoint-8"))
    assert_same(resumed, whole)


def test_a_trainer_trains_twice_and_leaves_an_ordinary_model(mpi_tmp_path):
    trainers = [make(k, mpi_tmp_path, max_steps=3) for k in (transformers.Trainer, Trainer)]
    for trainer in trainers:
        torch.manual_seed(0)
        trainer.train()
        trainer.train()
    assert_same(*trainers)
    if bytesched.rank() == 0:
        trainer.model(
            dataset()[0]["input_ids"][None].to(trainer.args.device)
        ).logits.sum().backward()
    torch.nn.parallel.DistributedDataParallel(trainer.model)


def test_what_cannot_work_is_refused(tmp_path):
    with pytest.raises(bytesched.UsageError, match="optim='lomo'"):
        make(Trainer, tmp_path, optim="lomo")
    with pytest.raises(bytesched.UsageError, match="did you mean partition"):
        Trainer(gpt2(), settings={"partiton": 1024})
