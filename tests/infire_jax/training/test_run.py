"""Whole runs on a tiny model. notebooks/4-lora.ipynb, which a test executes, trains a real one."""

import json
import logging
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from infire_jax import CheckpointError, ConfigError, finetune, load_model
from infire_jax.lora.peft import TENSORS, read_adapter
from infire_jax.training.checkpoints import checkpoints_in
from infire_jax.training.examples import Example
from infire_jax.training.objective import Objective
from infire_serve.cli import main
from tests.checkpoints import write_checkpoint
from tests.reference import random_prompts

RELEASED = Path(__file__).parent / "released" / "v1"
BASE = Path(__file__).parents[1] / "bundle" / "released" / "v1" / "llama"
CHATS = [
    [{"role": "user", "content": str(number)}, {"role": "assistant", "content": "it is a number"}]
    for number in range(12)
]
OPTIONS = {
    "rank": 1,
    "targets": ["v_proj"],
    "learning_rate": 0.03,
    "batch_size": 4,
    "steps": 6,
    "checkpoint_every": 2,
}


@pytest.fixture(scope="module")
def model():
    return load_model(BASE)


@pytest.fixture(scope="module")
def whole(model, tmp_path_factory):
    output = tmp_path_factory.mktemp("whole")
    return finetune(model, CHATS, output, **OPTIONS), output


def stopped_after_step(step, model, output):
    """As by Ctrl-C, just before that step's checkpoint is due."""

    def interrupt(record):
        if record.getMessage().startswith(f"step {step + 1} "):
            raise KeyboardInterrupt

    logger = logging.getLogger("infire_jax")
    logger.setLevel(logging.INFO)
    logger.addFilter(interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            finetune(model, CHATS, output, **OPTIONS)
    finally:
        logger.removeFilter(interrupt)


def test_the_held_out_loss_falls_and_the_base_keeps_its_very_buffers(model, whole):
    result, output = whole
    assert list(result.held_out_losses) == [0, 2, 4, 6]
    assert result.held_out_losses[6] < result.held_out_losses[0]
    assert {id(leaf) for leaf in jax.tree.leaves(model)} < {
        id(leaf) for leaf in jax.tree.leaves(result.model)
    }
    assert not model.updates()
    assert read_adapter(output).digest() == result.model.adapter().digest()


def test_a_stopped_run_resumes_to_the_same_bits_from_the_command_line(model, whole, tmp_path, capsys):
    stopped_after_step(3, model, output := tmp_path / "out")
    assert [path.name for path in output.glob("*/*")] == ["3"]
    (data := tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": each}) + "\n" for each in CHATS)
    )
    flags = (
        "--rank 1 --targets v_proj --learning-rate 0.03 --batch-size 4 --steps 6 --checkpoint-every 2 --json"
    )
    assert main(["finetune", "--model", str(BASE), "-i", str(data), "-o", str(output), *flags.split()]) == 0
    printed = capsys.readouterr()
    assert "resuming after step 3" in printed.err
    assert json.loads(printed.out)["losses"] == whole[0].losses
    assert (output / TENSORS).read_bytes() == (whole[1] / TENSORS).read_bytes()


def test_the_released_checkpoint_resumes_to_the_released_adapter(model, tmp_path):
    """Never write these files again: add a folder for a new version."""
    shutil.copytree(RELEASED / "checkpoints", tmp_path / "checkpoints")
    result, expected = finetune(model, CHATS, tmp_path, **OPTIONS), load_model(BASE, lora=RELEASED).adapter()
    assert result.losses[:3] == json.loads((RELEASED / "checkpoints/3/run/metadata").read_text())["losses"]
    for name, ours in result.model.adapter().factors.items():
        theirs = expected.factors[name]
        assert ours.scale == theirs.scale == 2
        # Another processor sums in another order.
        np.testing.assert_allclose(
            ours.b @ ours.a, theirs.b @ theirs.a, atol=0.05 * np.abs(theirs.b @ theirs.a).max()
        )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rank": 2}, "rank was 1, not 2"),
        ({"steps": 7}, "steps was 6, not 7"),
        ({"held_out": 0.5}, "the data's digest was"),
        ({"held_out": 1.0}, "a share from 0 to below 1"),
        ({"targets": ["lm_head"], "overwrite": True}, "'lm_head' matches nothing; choose from down_proj"),
        ({"learning_rate": float("nan")}, "learning_rate must be a positive number"),
        ({"learning_rate": 1e38, "overwrite": True}, "no longer finite"),
        ({"epochs": 2}, "either epochs or steps"),
        ({"weights": "dense"}, "no effect on a loaded model"),
        ({"lr": 1}, "no option lr"),
    ],
    ids=str,
)
def test_a_mistake_is_named_and_costs_nothing(model, whole, changes, message):
    def files():
        return {path: path.read_bytes() for path in whole[1].rglob("*") if path.is_file()}

    before = files()
    with pytest.raises(ConfigError, match=message):
        finetune(model, CHATS, whole[1], **OPTIONS | changes)
    assert files() == before


def test_an_output_that_is_taken_or_damaged_is_replaced_only_on_request(model, whole, tmp_path):
    whole[0].model.save_lora(tmp_path)
    with pytest.raises(ConfigError, match="holds an adapter already"):
        finetune(model, CHATS, tmp_path, **OPTIONS)
    shutil.copytree(whole[1], tmp_path, dirs_exist_ok=True)
    with checkpoints_in(tmp_path, False), pytest.raises(ConfigError, match="another process"):
        finetune(model, CHATS, tmp_path, **OPTIONS)
    (tmp_path / "checkpoints/6/run/metadata").write_text("{")
    with pytest.raises(CheckpointError, match="checkpoints/6 is damaged"):
        finetune(model, CHATS, tmp_path, **OPTIONS)
    finetune(model, CHATS, tmp_path, **OPTIONS | {"steps": 1}, overwrite=True)
    assert [path.name for path in tmp_path.glob("*/*")] == ["1"]


@pytest.mark.transformers
def test_the_loss_and_its_gradient_are_pefts_also_on_shards_that_divide_nothing(tmp_path):
    import peft
    import torch
    import transformers

    base = write_checkpoint(tmp_path / "base", "qwen2", "float32", num_hidden_layers=1)
    objective = Objective(load_model(base, tensor_parallel_size=3).with_lora(rank=2))
    vector = np.random.default_rng(0).normal(0, 0.1, objective.start.shape).astype(np.float32)
    objective.model(vector).save_lora(tmp_path / "adapter")
    prompts = random_prompts(50, 30)
    rows = [(Example(tuple(ids), tuple(range(20, len(ids)))),) for ids in prompts]
    loss, gradient = objective.loss_and_gradient(vector, rows)

    theirs = transformers.AutoModelForCausalLM.from_pretrained(base)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "adapter", is_trainable=True)
    logits = torch.cat([theirs(torch.tensor([ids])).logits[0, 19:-1] for ids in prompts])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(prompts[0][20:] + prompts[1][20:]))
    expected.backward()
    parts = [each.grad.ravel() for _, each in sorted(theirs.named_parameters()) if each.requires_grad]
    assert loss == pytest.approx(expected.item(), rel=1e-5)
    np.testing.assert_allclose(gradient, torch.cat(parts), atol=1e-5)
