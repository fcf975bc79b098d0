"""Hugging Face's models train as they do under DDP, and keep the overlap."""

import copy

import pytest
import torch
import torch.distributed as dist
from harness import late_backward, outcome, sgd
from torch.nn.parallel import DistributedDataParallel

import bytesched
from bytesched.torch import ScheduledOptimizer

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
TIMEOUT_S = 120
STEPS = 3

TOKENS = {"vocab_size": 1100, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 2}
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = {**SIZES, "intermediate_size": 48, "num_key_value_heads": 1}
MODELS = {
    "gpt2": ("CausalLM", SIZES),
    "bert": ("MaskedLM", {**SIZES, "intermediate_size": 48}),
    "t5": (
        "Seq2SeqLM",
        {**SIZES, "num_decoder_layers": 2, "d_ff": 48, "decoder_start_token_id": 0},
    ),
    "llama": ("CausalLM", DECODER),
    "mixtral": ("CausalLM", {**DECODER, "num_local_experts": 8, "experts_implementation": "eager"}),
}


@pytest.fixture(scope="module", autouse=True)
def process_group():
    dist.init_process_group("gloo")
    yield
    dist.destroy_process_group()


def train(model, wrapped, optimizer, generates):
    torch.manual_seed(1 + bytesched.rank())
    texts = []
    for _ in range(STEPS):
        tokens = torch.randint(3, 1100, (2, 5)).to(bytesched.device())
        optimizer.zero_grad()
        wrapped(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        if generates:
            output = model.eval().generate(
                tokens, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
            )
            texts.append(output.logits)
            model.train()
    return texts, copy.deepcopy(model.state_dict())


@pytest.mark.parametrize("checkpoints", [None, "reentrant", "modern"])
@pytest.mark.parametrize("name", MODELS)
def test_model_trains_as_under_ddp_with_no_needless_wait(name, checkpoints):
    def script(run):
        head, sizes = MODELS[name]
        config = transformers.AutoConfig.for_model(name, **sizes, **TOKENS)
        model = run.model(getattr(transformers, f"AutoModelFor{head}").from_config(config))
        model.double().train()
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": checkpoints == "reentrant"})
        twin, generates = copy.deepcopy(model), bool(checkpoints) and name != "bert"
        expected = train(twin, DistributedDataParallel(twin), sgd(twin), generates)

        optimizer = ScheduledOptimizer(sgd(model), model)
        with late_backward(run.rank == 1, 0.15):
            seen = train(model, model, optimizer, generates)
        torch.testing.assert_close(seen, expected, rtol=1e-5, atol=1e-6)  # some layers use fp32
        stats = optimizer.stats()
        assert not {"alias", "gradients", "optimizer"} & stats["wait_s_by_cause"].keys(), stats
        assert run.rank or stats["overlapped_steps"], stats

    outcome(script)
