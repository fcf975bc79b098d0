"""The benchmark's models, with random weights and data. None has dropout.

Each takes its batch as keywords and returns a mapping with a "loss".
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

Batch = dict[str, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Workload:
    make_model: Callable[[], nn.Module]
    make_batch: Callable[[torch.Generator], Batch]
    optimizer: "partial[torch.optim.Optimizer]"
    # The repeated units, which FSDP2 shards and per-block compilation compiles.
    blocks: Callable[[nn.Module], Iterable[nn.Module]]
    autocast: bool = False

    def model(self) -> nn.Module:
        """The same weights on every rank and at every call."""
        torch.manual_seed(0)
        return self.make_model().train()

    def batches(self, rank: int) -> Iterator[Batch]:
        generator = torch.Generator().manual_seed(1 + rank)
        while True:
            yield self.make_batch(generator)


def gradient_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


# transformers takes seconds to import, so only the models that need it do.
def _gpt2(symbols: int) -> nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=symbols,
        n_positions=128,
        n_embd=384,
        n_layer=6,
        n_head=6,
        activation_function="gelu",
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"
    return model


def _bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(
        hidden_size=384,
        intermediate_size=4 * 384,
        num_hidden_layers=6,
        num_attention_heads=6,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    return BertForSequenceClassification(config)


def _resnet50() -> nn.Module:
    from transformers import ResNetConfig, ResNetForImageClassification

    model = ResNetForImageClassification(ResNetConfig(num_labels=1000))
    # Blocks start near the identity. Otherwise training amplifies a change in the order of
    # sums so much that no two contenders' losses could be compared.
    for block in _resnet_blocks(model):
        nn.init.constant_(block.layer[-1].normalization.weight, 0.05)
    return model


def _resnet_blocks(model: nn.Module) -> list[nn.Module]:
    return [block for stage in model.resnet.encoder.stages for block in stage.layers]


class _VGG16(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        channels = 3
        for width, depth in ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3)):
            for _ in range(depth):
                convolution = nn.Conv2d(channels, width, 3, padding=1)
                nn.init.kaiming_normal_(convolution.weight)
                self.layers.extend([convolution, nn.ReLU(inplace=True)])
                channels = width
            self.layers.append(nn.MaxPool2d(2))
        self.layers.extend([nn.Flatten(), nn.Linear(512 * 7 * 7, 4096), nn.ReLU()])
        self.layers.extend([nn.Linear(4096, 4096), nn.ReLU(), nn.Linear(4096, 1000)])

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> Batch:
        return {"loss": F.cross_entropy(self.layers(pixel_values), labels)}


class _Tiny(nn.Module):
    """2,000 tensors of at most 1 KiB: all overhead."""

    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(1000))

    def forward(self, features: torch.Tensor) -> Batch:
        for layer in self.layers:
            features = features.add(layer(features), alpha=0.01)
        return {"loss": features.square().mean()}


def _weighted_layers(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.layers if hasattr(layer, "weight")]


def _text(symbols: int, generator: torch.Generator) -> Batch:
    tokens = torch.randint(symbols, (8, 128), generator=generator)
    return {"input_ids": tokens, "labels": tokens}


def _labelled_text(generator: torch.Generator) -> Batch:
    return _text(30522, generator) | {"labels": torch.randint(2, (8,), generator=generator)}


def _images(count: int, generator: torch.Generator) -> Batch:
    return {
        "pixel_values": torch.randn(count, 3, 224, 224, generator=generator),
        "labels": torch.randint(1000, (count,), generator=generator),
    }


def _features(generator: torch.Generator) -> Batch:
    return {"features": torch.randn(8, 16, generator=generator)}


_ADAMW = partial(torch.optim.AdamW, lr=1e-4)
_SGD = partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=1e-4)


def _language_model(symbols: int, autocast: bool = False) -> Workload:
    return Workload(
        partial(_gpt2, symbols),
        partial(_text, symbols),
        _ADAMW,
        lambda model: model.transformer.h,
        autocast,
    )


WORKLOADS = {
    "gpt2": _language_model(256),
    "resnet50": Workload(_resnet50, partial(_images, 4), _SGD, _resnet_blocks),
    "gpt2-tied": _language_model(16384),
    "bert": Workload(_bert, _labelled_text, _ADAMW, lambda model: model.bert.encoder.layer),
    "gpt2-bf16": _language_model(256, autocast=True),
    "vgg16": Workload(_VGG16, partial(_images, 2), partial(_SGD, lr=1e-4), _weighted_layers),
    "tiny": Workload(_Tiny, _features, _SGD, _weighted_layers),
}
