"""ScheduledStrategy against Lightning's own DDP strategy, in float64."""

import functools
import logging

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from trainers.checks import Lag, assert_no_needless_wait, forbid_ddp, forbid_stock_clip

import bytesched
from bytesched.torch.lightning import ScheduledStrategy
from bytesched.torch.session import session

JOB = "trainers"
ROWS, BATCH, WIDTH = 48, 4, 32
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
pytestmark = pytest.mark.filterwarnings("ignore")


def loader():
    generator = torch.Generator().manual_seed(1)
    x, y = (torch.randn(ROWS, WIDTH, generator=generator, dtype=torch.float64) for _ in "xy")
    return DataLoader(TensorDataset(torch.arange(ROWS), x, y), batch_size=BATCH, shuffle=True)


def mlp():
    layers = [nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(WIDTH), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH)).double()


class Regressor(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(bytesched.rank())  # the strategy must copy rank 0's weights
        self.net, self.lag, self.rows = mlp(), Lag(), []

    def loss(self, batch):
        _, x, y = batch
        return nn.functional.mse_loss(self.lag(self.net(x.to(self.net[0].weight.dtype))), y)

    def training_step(self, batch, index):
        self.rows += batch[0].tolist()
        self.log("loss", loss := self.loss(batch))
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Adversaries(Regressor):
    """Manual optimization: two optimizers in turn, with accumulation and clipping by hand."""

    def __init__(self):
        super().__init__()
        self.critic, self.automatic_optimization = nn.Linear(WIDTH, 1).double(), False

    def training_step(self, batch, index):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with optimizer.toggle_model(sync_grad=index % 2 == 1):
                self.manual_backward(sign * self.lag(self.critic(self.net(batch[1]))).pow(2).mean())
            if index % 2:
                self.clip_gradients(optimizer, 0.05)
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (self.net, self.critic)]


class Staged(Regressor):
    """Unfreezes a layer in the second epoch, and takes a new optimizer in the third."""

    def __init__(self):
        super().__init__()
        self.net[0].requires_grad_(False)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net[1:].parameters(), 0.1, momentum=0.9)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.trainer.optimizers[0].add_param_group({"params": self.net[0].parameters()})
        elif self.current_epoch == 2:
            self.trainer.optimizers = [torch.optim.Adam(self.parameters(), 0.01)]
        if self.current_epoch == 1 and type(self.trainer.strategy) is DDPStrategy:
            # DDP sees only the parameters that needed a gradient when it was made.
            self.net[0].weight.register_hook(lambda g: self.trainer.strategy.reduce(g.clone()))


def fit(strategy, folder, module=Regressor, resume=None, **options):
    model = module()
    defaults = {"max_epochs": 2, "logger": False, "enable_checkpointing": False}
    if type(strategy) is DDPStrategy:
        strategy.parallel_devices = [bytesched.device()] * bytesched.size()
    trainer = L.Trainer(
        strategy=strategy,
        accelerator=bytesched.device().type,
        default_root_dir=folder,
        enable_progress_bar=False,
        enable_model_summary=False,
        **defaults | options,
    )
    trainer.fit(model, loader(), loader(), ckpt_path=resume)
    return trainer, model


@pytest.fixture
def both(mpi_tmp_path, monkeypatch):
    """Fits under DDP and under bytesched, compares, and returns the latter's trainer and model."""

    def run(module=Regressor, keywords=None, tolerance=1e-9, **options):
        ddp = DDPStrategy(find_unused_parameters=module is Adversaries, **keywords or {})
        theirs, reference = fit(ddp, mpi_tmp_path, module, **options)
        forbid_ddp(monkeypatch)
        forbid_stock_clip(monkeypatch)
        strategy = ScheduledStrategy(partition=2048, **keywords or {})
        ours, model = fit(strategy, mpi_tmp_path, module, **options)
        close = functools.partial(torch.testing.assert_close, atol=tolerance, rtol=tolerance)
        close(dict(model.named_parameters()), dict(reference.named_parameters()))
        if module is not Adversaries:  # DDP sends buffers once a batch, and we once a pass
            close(model.state_dict(), reference.state_dict())
            close(ours.callback_metrics, theirs.callback_metrics, atol=1e-6 + tolerance)
        assert model.rows == reference.rows
        return ours, model

    return run


@pytest.mark.parametrize("clip", [None, 0.05])
def test_fit_matches_ddp_and_overlaps(both, clip):
    trainer, model = both(gradient_clip_val=clip)
    rows = bytesched.allgather(torch.tensor(model.rows)).flatten()
    assert sorted(rows.tolist()) == sorted(2 * list(range(ROWS)))
    assert (trainer.world_size, trainer.num_devices, trainer.num_nodes) == (2, 2, 1)
    [stats] = trainer.strategy.optimizer_stats()
    assert stats["steps"] == 12
    assert_no_needless_wait(stats, overlaps=clip is None)


def test_accumulation_sends_once_a_step(both):
    before = session().rounds
    trainer, _ = both(accumulate_grad_batches=4, gradient_clip_val=0.05)
    assert session().rounds - before == trainer.global_step == 4


def test_two_optimizers_by_hand(both):
    trainer, _ = both(Adversaries)
    assert [stats["steps"] for stats in trainer.strategy.optimizer_stats()] == [6, 6]


def test_unfreezing_and_a_new_optimizer(both):
    both(Staged, max_epochs=3)


def test_buffers_can_stay_local(both):
    _, model = both(keywords={"broadcast_buffers": False})
    first, second = bytesched.allgather(model.net[1].running_mean)
    assert not first.equal(second)


def test_clipping_by_value(both):
    both(gradient_clip_val=0.001, gradient_clip_algorithm="value")


def test_bf16_autocast(both):
    class Single(Regressor):
        def __init__(self):
            super().__init__()
            self.net.float()

        def loss(self, batch):
            return super().loss([each.float() for each in batch])

    both(Single, tolerance=1e-5, precision="bf16-mixed")


def test_rank_0_alone_logs_and_saves_and_a_resumed_fit_goes_on(tmp_path, mpi_tmp_path):
    _, whole = fit(DDPStrategy(), mpi_tmp_path)
    options = {"enable_checkpointing": True, "log_every_n_steps": 1, "max_epochs": 1}
    saver = ModelCheckpoint(mpi_tmp_path, filename="first")
    logger = CSVLogger(tmp_path, version=0)  # each rank has its own tmp_path
    callbacks = [saver, LearningRateMonitor()]
    trainer, _ = fit(ScheduledStrategy(), tmp_path, logger=logger, callbacks=callbacks, **options)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    written = {path.name for path in tmp_path.rglob("*.*")}
    assert written >= {"metrics.csv", "last.ckpt"} if bytesched.rank() == 0 else not written
    if bytesched.rank() == 0:
        assert "lr-AdamW" in next(tmp_path.rglob("metrics.csv")).read_text()

    for strategy in (DDPStrategy(), ScheduledStrategy()):
        trainer, model = fit(strategy, mpi_tmp_path, resume=mpi_tmp_path / "first.ckpt")
        torch.testing.assert_close(model.state_dict(), whole.state_dict(), atol=1e-9, rtol=1e-9)
    assert_no_needless_wait(*trainer.strategy.optimizer_stats())


def test_the_model_is_an_ordinary_one_after_a_fit(tmp_path):
    trainer, model = fit(ScheduledStrategy(), tmp_path, max_epochs=1)
    if bytesched.rank() == 0:
        model.loss(next(iter(loader()))).backward()
        trainer.optimizers[0].step()
    nn.parallel.DistributedDataParallel(model.to(bytesched.device()))  # a fit ends on the CPU
    [metrics] = trainer.validate(model, loader(), verbose=False)
    assert metrics["val_loss"] > 0


def test_misspelt_setting_and_idle_devices_are_named(recwarn):
    with pytest.raises(bytesched.UsageError, match="did you mean partition"):
        ScheduledStrategy(partiton=1024)
    L.Trainer(strategy=ScheduledStrategy(), accelerator="cpu", devices=4, logger=False)
    told = any("bytesched run -np 4" in str(warning.message) for warning in recwarn)
    assert told == (bytesched.rank() == 0)


def test_sharded_optimizer_matches_ddp(mpi_tmp_path):
    theirs, _ = fit(DDPStrategy(), mpi_tmp_path, gradient_clip_val=0.1)
    ours, _ = fit(ScheduledStrategy(shard_optimizer=True), mpi_tmp_path, gradient_clip_val=0.1)
    states = (trainer.optimizers[0].state_dict()["state"] for trainer in (ours, theirs))
    torch.testing.assert_close(*states)
    bytesched.barrier()
