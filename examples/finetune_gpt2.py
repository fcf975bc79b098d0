"""Fine-tune GPT-2 on a UTF-8 text file.

    bytesched run -np 2 python examples/finetune_gpt2.py book.txt

SIGTERM or SIGUSR1 saves a checkpoint and stops. The same command then resumes, and ends with the
weights of an unbroken run.
"""

import argparse
import math
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

import torch
from rich.progress import Progress, TextColumn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

import bytesched
from bytesched.torch import ScheduledOptimizer

CHECKPOINT_FORMAT = 1


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path, help="the file to learn from, on every host")
    for flag, kind, default, text in (
        ("--model", str, "distilbert/distilgpt2", "a Hugging Face name or a folder"),
        ("--output", Path, "finetuned", "folder for the checkpoint and the final model"),
        ("--steps", int, 200, "optimizer steps in all"),
        ("--batch", int, 4, "sequences for each rank in a step"),
        ("--context", int, 128, "tokens in a sequence"),
        ("--lr", float, 5e-5, "peak learning rate"),
        ("--save-every", int, 50, "steps between checkpoints"),
    ):
        parser.add_argument(flag, type=kind, default=default, help=f"{text} (%(default)s)")
    options = parser.parse_args()
    for name, floor in {"steps": 0, "batch": 0, "context": 1, "lr": 0, "save_every": 0}.items():
        if not getattr(options, name) > floor:
            parser.error(f"--{name.replace('_', '-')} must be above {floor}")
    return options


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8.")


def learning_rate(step: int, steps: int, peak: float) -> float:
    """Rise for the first tenth of the steps, and fall along a cosine."""
    return peak * min(1, 10 * (step + 1) / steps) * (1 + math.cos(math.pi * step / steps)) / 2


def save(path: Path, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Replace the checkpoint in one move, so that a crash leaves the last one whole."""
    checkpoint = {
        "format": CHECKPOINT_FORMAT,
        "step": step,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
    }
    draft = path.with_suffix(".partial")
    with draft.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def resume(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Load the checkpoint, if there is one, and return the number of steps done."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            return 0
        checkpoint = torch.load(path, map_location="cpu")
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        return checkpoint["step"]
    except (OSError, EOFError, KeyError, RuntimeError, pickle.UnpicklingError) as error:
        sys.exit(f"Cannot use {path} for this model. Choose another --output.\n{error!r:.300}")


def main() -> None:
    options = parse_arguments()
    text = read_text(options.text)
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda *_: stop.set())

    disable_progress_bar()
    try:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        model = AutoModelForCausalLM.from_pretrained(options.model)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load --model {options.model}: {error}")
    if options.context > (longest := model.config.max_position_embeddings):
        sys.exit(f"--context is {options.context}, but {options.model} takes at most {longest}.")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < options.context:
        sys.exit(
            f"{options.text} is too short: it has {len(tokens)} tokens, and one sequence takes "
            f"{options.context}. Use a longer text or a smaller --context."
        )
    sequences = tokens.unfold(0, options.context, 1)

    rank, ranks, device = bytesched.rank(), bytesched.size(), bytesched.device()
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters())
    # Only rank 0 needs the file: wrapping copies its weights and optimizer state to the others.
    checkpoint = options.output / "checkpoint.pt"
    done = bytesched.broadcast_object(resume(checkpoint, model, optimizer) if rank == 0 else None)
    optimizer = ScheduledOptimizer(optimizer, model)
    if rank == 0:
        print(f"Resuming after step {done}." if done else f"Training on {len(tokens):,} tokens.")

    losses, stopping = [], False
    columns = (*Progress.get_default_columns(), TextColumn("loss {task.fields[loss]:.3f}"))
    with Progress(*columns, disable=rank != 0) as progress:
        bar = progress.add_task("Training", total=options.steps, completed=done, loss=math.nan)
        while done < options.steps and not stopping:
            # The batch, the dropout and the rate follow from the step, so resuming is exact.
            torch.manual_seed(done * ranks + rank)
            batch = sequences[torch.randint(len(sequences), (options.batch,))].to(device)
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(done, options.steps, options.lr)

            optimizer.zero_grad()
            logits = model(batch[:, :-1], use_cache=False).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            # A signal reaches the ranks at different moments, so they vote on stopping. Here, no
            # gradient is on the wire for the vote to queue behind.
            report = bytesched.allreduce(torch.tensor([loss.item(), stop.is_set()], device="cpu"))
            losses.append(report[0].item())
            stopping = report[1].item() > 0
            loss.backward()
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()

            done += 1
            progress.update(bar, completed=done, loss=losses[-1])
            if rank == 0 and (stopping or done % options.save_every == 0 or done == options.steps):
                save(checkpoint, done, model, optimizer)

    if rank != 0:
        return
    if losses:
        print(f"{len(losses)} steps on {ranks} rank(s): loss {losses[0]:.3f} to {losses[-1]:.3f}.")
    if done < options.steps:
        print(f"Stopped after step {done}. Run the same command to resume from {checkpoint}.")
    else:
        model.save_pretrained(options.output)
        tokenizer.save_pretrained(options.output)
        print(f"The model is in {options.output}.")


if __name__ == "__main__":
    main()
