"""Both trainers under plain mpirun, on two hosts with a link slow enough to show the overlap."""

import json
import sys
from pathlib import Path

from ranks import run_command
from trainers.checks import NEEDLESS

SCRIPT = """
import json, torch, lightning, transformers
from bytesched.torch.lightning import ScheduledStrategy
from bytesched.torch.transformers import Trainer

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(*(torch.nn.Linear(160, 160) for _ in range(4)))
    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}
    def training_step(self, batch):
        self.log("loss", loss := self(**batch)["loss"], sync_dist=True)
        return loss
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

def report(trainer, rank):
    with open(f"{type(trainer).__name__}-{rank}.json", "w") as file:
        json.dump(*trainer.optimizer_stats(), file)

rows = [{"x": x} for x in torch.randn(2 * 8 * 2 * 10, 160)]
args = transformers.TrainingArguments(
    "out", num_train_epochs=1, gradient_accumulation_steps=2, logging_steps=1, disable_tqdm=True
)
trainer = Trainer(Model(), args, train_dataset=rows)
trainer.train()
report(trainer, args.process_index)

trainer = lightning.Trainer(
    strategy=ScheduledStrategy(), max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=0.01,
    log_every_n_steps=1, enable_progress_bar=False,
)
trainer.fit(Model(), torch.utils.data.DataLoader(rows, batch_size=8))
assert (trainer.num_nodes, trainer.num_devices) == (2, 1)
report(trainer.strategy, trainer.node_rank)
"""


def test_clipped_accumulated_steps_overlap(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    mpirun = [Path(sys.executable).with_name("mpiexec"), "-hosts", "host0,host1", "-np", 2]
    command = [*mpirun, sys.executable, "train.py"]
    # The least automatic credit holds this whole model, so the norm could overtake no pull.
    env = {"BYTESCHED_CREDIT": "32KiB"}
    done = run_command(command, env=env, hosts=2, rate="10mbit", cwd=tmp_path, timeout=120)
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("Trainer", "ScheduledStrategy"):
        both = [json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in range(2)]
        for stats in both:
            assert stats["overlapped_steps"] >= 4, both
            assert stats["steps"] == 10 and not NEEDLESS & stats["wait_s_by_cause"].keys(), stats
