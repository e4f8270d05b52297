"""Losses and gradients, for every architecture."""

import pytest
import torch
import torch.nn.functional as F
from slmzoo import ZooTrainer
from slmzoo.modeling.layers import Dropout
from slmzoo.training.training_session import enable_gradient_checkpointing
from testing_utils import (
    DEVICE,
    VOCAB_SIZE,
    assert_close,
    build_random_model,
    collect_gradients,
    every_architecture,
    gradient_checked,
    make_input_ids,
)
from transformers import Trainer, TrainingArguments, default_data_collator

pytestmark = pytest.mark.on_device
ON_CPU = DEVICE.type == "cpu"


def make_uneven_rows():
    ids = make_input_ids(8, 40).cpu()
    mask = (torch.arange(40) < torch.tensor([40, 5, 33, 9, 2, 21, 38, 12])[:, None]).long()
    return [
        {"input_ids": i, "attention_mask": m, "labels": i.masked_fill(m == 0, -100)}
        for i, m in zip(ids, mask, strict=True)
    ]


def make_uneven_batch():
    return {name: value.to(DEVICE) for name, value in default_data_collator(make_uneven_rows()).items()}


def run_one_step(model, directory, trainer_class=Trainer, **options):
    """Return the change in the weights after one step of plain SGD at rate 1, which is minus the gradient."""
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    settings = {
        "per_device_train_batch_size": 8,
        "max_steps": 1,
        "optim": "sgd",
        "learning_rate": 1.0,
        "max_grad_norm": 0,
    }
    arguments = TrainingArguments(
        directory, use_cpu=ON_CPU, save_strategy="no", logging_steps=1, disable_tqdm=True, **settings | options
    )
    trainer = trainer_class(model, arguments, train_dataset=make_uneven_rows())
    trainer.train()
    return {name: weight.detach() - before[name] for name, weight in model.named_parameters()}, trainer


@gradient_checked
def test_accumulation_gives_gradients_of_one_batch(name, tmp_path):
    complete, _ = run_one_step(build_random_model(name), tmp_path)
    for trainer_class in (Trainer, ZooTrainer):
        parts, _ = run_one_step(
            build_random_model(name),
            tmp_path,
            trainer_class,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=4,
        )
        assert_close(parts, complete)
    assert all(change.any() for key, change in complete.items() if "router" in key)


@gradient_checked
def test_checkpointing_changes_no_gradient_and_every_weight_has_one(name):
    model = build_random_model(name).train()
    ids = make_input_ids(3, 20)
    model(ids, labels=ids).loss.backward()
    plain = collect_gradients(model)
    assert plain.keys() == dict(model.named_parameters()).keys()
    enable_gradient_checkpointing(model)
    model(ids, labels=ids, use_cache=True).loss.backward()
    assert_close(collect_gradients(model), plain)


@every_architecture
def test_loss_without_logits_equals_plain_one(name, monkeypatch):
    monkeypatch.setattr("slmzoo.modeling.loss.CHUNK_LOGITS", 7 * VOCAB_SIZE)
    model = build_random_model(name)
    batch = make_uneven_batch()
    plain = model(**batch)
    (3 * plain.loss).backward()
    expected = collect_gradients(model)
    fast = model(**batch, return_logits=False)
    (3 * fast.loss).backward()
    assert fast.logits is None and plain.logits.shape == (8, 40, VOCAB_SIZE)
    assert_close(fast.loss, plain.loss)
    assert_close(collect_gradients(model), expected)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_close(model(**batch, return_logits=False).loss, model(**batch).loss, 5e-3)


@every_architecture
def test_evaluation_sees_only_logits_and_language_model_loss(name, tmp_path):
    model = build_random_model(name)
    seen = []
    arguments = TrainingArguments(tmp_path, use_cpu=ON_CPU, disable_tqdm=True)
    metrics = Trainer(model, arguments, compute_metrics=lambda matches: seen.append(matches) or {}).evaluate(
        make_uneven_rows()
    )
    logits, labels = map(torch.tensor, (seen[0].predictions, seen[0].label_ids))
    assert metrics["eval_loss"] == pytest.approx(F.cross_entropy(logits[:, :-1].mT, labels[:, 1:]).item(), abs=1e-4)


def test_router_loss_is_by_length_so_far_and_is_logged_apart(tmp_path):
    model = build_random_model("mor", max_position_embeddings=512).train()
    ids = make_input_ids(1, 400)
    scores = []
    with model.model.router.register_forward_hook(lambda _, __, output: scores.append(output[0, :-1])):
        output = model(ids, labels=ids)
    classes = torch.tensor([0] * 169 + [1] * 171 + [2] * 59, device=DEVICE)
    assert_close(output.router_loss, F.cross_entropy(scores[0], classes))
    assert_close(output.loss, output.lm_loss + 0.1 * output.router_loss)

    _, trainer = run_one_step(
        build_random_model("mor"), tmp_path, ZooTrainer, per_device_train_batch_size=2, gradient_accumulation_steps=4
    )
    logged = trainer.state.log_history[0]
    assert logged["loss"] == pytest.approx(logged["lm_loss"] + 0.1 * logged["router_loss"], rel=1e-4)
    assert 1 < logged["mean_depth"] < 5


@pytest.mark.parametrize("scale", [1 / 8, 65536])
def test_router_follows_scale_of_loss_computed_outside(scale):
    model = build_random_model("mor").train()
    ids = make_input_ids(4, 30)
    model(ids, labels=ids).loss.backward()
    local = collect_gradients(model)["model.router.classifier.weight"]
    (scale * F.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:])).backward()
    assert 0.5 < collect_gradients(model)["model.router.classifier.weight"].norm() / scale / local.norm() < 2


@gradient_checked
def test_label_smoothing_shifts_labels(name, tmp_path):
    model = build_random_model(name)
    batch = make_uneven_batch()
    expected = F.cross_entropy(model(**batch).logits[:, :-1].mT, batch["labels"][:, 1:], label_smoothing=0.1)
    changes, trainer = run_one_step(model, tmp_path, label_smoothing_factor=0.1)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(expected.item(), abs=1e-3)
    assert all(change.any() for key, change in changes.items() if "router" in key)


@every_architecture
@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"use_cache": True}, {"attention_mask": torch.ones(2, 23, device=DEVICE)}]
)
def test_packed_documents_do_not_see_each_other(name, options):
    model = build_random_model(name)
    first = make_input_ids(2, 9)
    second = make_input_ids(2, 14, seed=4)
    positions = torch.cat([torch.arange(9), torch.arange(14)]).expand(2, -1).to(DEVICE)
    packed = model(torch.cat([first, second], 1), position_ids=positions, **options)
    alone = model(second)
    assert_close(packed.logits[:, 9:], alone.logits)
    if alone.depths is not None:
        assert torch.equal(packed.depths[:, 9:], alone.depths)


def test_batch_norm_keeps_padding_out_of_its_statistics():
    ids = make_input_ids(4, 6)
    plain = build_random_model("names-mlp-bn").train()
    padded = build_random_model("names-mlp-bn").train()
    expected = plain(ids).logits
    assert_close(padded(F.pad(ids, (3, 2)), F.pad(torch.ones_like(ids), (3, 2))).logits[:, 3:-2], expected)
    assert_close(padded.model.norm.running_mean, plain.model.norm.running_mean)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_drops_its_share_of_every_lane_and_keeps_mean(p):
    torch.manual_seed(0)
    retained = Dropout(p)(torch.ones(50_000, 4, device=DEVICE))
    assert_close((retained == 0).float().mean(0), torch.full((4,), p), 0.01)
    assert retained.mean().item() == pytest.approx(1, abs=0.01)
