"""Code that was written without us in mind. Each test needs its library installed."""

import pytest
import torch
from agreement import assert_scan_agrees, assert_trains_alike
from torch import nn


@pytest.mark.parametrize("kind", ["default", "pure", "no_gate", "ltc"])
def test_ncps(kind):
    cells, wirings = pytest.importorskip("ncps.torch"), pytest.importorskip("ncps.wirings")
    if kind == "ltc":
        cell = cells.LTCCell(wirings.AutoNCP(6, 2), in_features=3, ode_unfolds=2).double()
    else:
        cell = cells.CfCCell(3, 6, mode=kind, backbone_units=5)
    xs, h = torch.randn(5, 2, 3, requires_grad=True), torch.rand(2, 6, requires_grad=True)
    assert_scan_agrees(lambda x, h: cell(x, h, 0.5), xs, h, [xs, h, *cell.parameters()])


@pytest.mark.parametrize("kind", ["Leaky", "Synaptic"])
@pytest.mark.parametrize("surrogate, reset", [("atan", "subtract"), ("fast_sigmoid", "zero")])
def test_snntorch(kind, surrogate, reset):
    snn, surrogates = pytest.importorskip("snntorch"), pytest.importorskip("snntorch.surrogate")
    options = {"spike_grad": getattr(surrogates, surrogate)(), "reset_mechanism": reset, "learn_beta": True}
    decays = (0.9,) if kind == "Leaky" else (0.8, 0.9)
    neuron, linear = getattr(snn, kind)(*decays, learn_threshold=True, **options), nn.Linear(3, 4)

    def cell(x, state):
        spikes, *state = neuron(linear(x), *state)
        return spikes, tuple(state)

    for _ in range(2):
        xs, state = torch.randn(8, 2, 3).mul(3).requires_grad_(), tuple(torch.zeros(2, 4) for _ in decays)
        assert_scan_agrees(cell, xs, state, [xs, *linear.parameters(), *neuron.parameters()])


def text(batch, length, labels):
    tokens = torch.randint(1, 30, (batch, length))
    mask = (torch.arange(length) < torch.randint(2, length + 1, (batch, 1))).long()
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens if labels is None else tokens[:, 0] % labels}


def images(batch):
    return {"pixel_values": torch.randn(batch, 3, 16, 16), "labels": torch.randint(2, (batch,))}


SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
SMALL |= {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TRANSFORMERS = {
    "BertForSequenceClassification": (SMALL | {"vocab_size": 30}, lambda n: text(n, n + 3, 2)),
    "DistilBertForSequenceClassification": (
        {"vocab_size": 30, "dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 12}
        | {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
        lambda n: text(n, n + 3, 2),
    ),
    "GPT2LMHeadModel": (
        {"vocab_size": 30, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
        lambda n: text(n, n + 3, None),
    ),
    "ResNetForImageClassification": ({"embedding_size": 4, "hidden_sizes": [8, 16], "depths": [1, 1]}, images),
    "ViTForImageClassification": (SMALL | {"image_size": 16, "patch_size": 8}, images),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers(name):
    kind, (options, batch) = getattr(pytest.importorskip("transformers"), name), TRANSFORMERS[name]
    assert_trains_alike(kind(kind.config_class(**options)).train(), [batch(3), batch(5)])
