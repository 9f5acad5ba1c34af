"""Checkpoints in FP8 and MXFP4: what is loaded from them, and their answers beside transformers'."""

import contextlib
import dataclasses
import json

import jax
import ml_dtypes
import numpy as np
import pytest

import unweight
from infire_jax import CheckpointError, ConfigError, MeshSpec
from infire_jax.checkpoint import open_tensors
from infire_jax.engine.config import EngineConfig
from infire_jax.engine.engine import Engine
from infire_jax.layers.linear import Stacked
from infire_jax.layers.storage import Storage
from infire_jax.layers.stored import StoredStack, Together, experts_together
from infire_jax.loading import ModelSource, check_tensors, declared
from infire_jax.loading.stages import load_stage
from infire_jax.models import Decoder, read_config
from infire_jax.planner.hardware import Hardware
from infire_jax.planner.plan import plan
from infire_sharding import Axis, Partition, stage_meshes
from tests.checkpoints import edit_json, write_checkpoint, write_files
from tests.families import Checkpoint
from tests.mixtures import write_mixture
from tests.quantised import E8M0, MXFP4, fp8_config, is_projection, to_fp8, to_mxfp4
from tests.wrong_kernels import on_this_cpu
from unweight.cpu import Cpu
from unweight.formats import CODED, DENSE, Fp8, Mxfp4

BLOCK = (48, 40)  # so that shards, heads and joined matrices all begin inside blocks


def contents(folder):
    with contextlib.closing(open_tensors(folder)) as tensors:
        read = {name: tensors.read(name) for name in tensors.infos}
    return json.loads((folder / "config.json").read_text()), read


def in_fp8(original, block=BLOCK, chosen=is_projection, scale_dtype=np.float32, **settings):
    config, tensors = contents(original)
    packed, plain = to_fp8(tensors, block, chosen, scale_dtype)
    published = config | {"quantization_config": fp8_config(block, **settings)}
    return Checkpoint(
        write_files(original.with_name("published"), published, packed, shards=1),
        write_files(original.with_name("reference"), config, plain, shards=1),
        config["torch_dtype"],
    )


def deepseek(folder, dtype="float32"):
    return in_fp8(write_mixture(folder / "original", "deepseek_v3", dtype))


def qwen3(folder, dtype="float32"):
    """Its embedding and head are FP8 too, and its keys are not, whatever config.json says."""
    original = write_checkpoint(folder / "original", "qwen3", dtype, num_hidden_layers=1)
    return in_fp8(original, (128, 128), lambda name: "norm" not in name and "k_proj" not in name)


@pytest.mark.slow
@pytest.mark.transformers
@pytest.mark.parametrize(
    ("model", "dtype", "devices"),
    [(deepseek, "float32", 1), (deepseek, "float32", 3), (qwen3, "float32", 4), (qwen3, "bfloat16", 1)],
)
def test_fp8_gives_what_transformers_does_with_no_slow_path(tmp_path, caplog, model, dtype, devices):
    model(tmp_path, dtype).assert_matches(tensor_parallel_size=devices)
    assert not [each for each in caplog.messages if "slow path" in each or "no use for" in each]


@pytest.mark.slow
@pytest.mark.transformers
def test_an_adapter_on_an_fp8_base_is_served_and_trained(tmp_path):
    checkpoint = qwen3(tmp_path).with_lora()
    checkpoint.assert_matches(length=20)
    checkpoint.assert_load_model_matches(length=20, differentiate=True)


@dataclasses.dataclass(frozen=True)
class WrongInFp8(Cpu):
    def matmul(self, x, packed):
        return super().matmul(x, packed) * (1.001 if packed.layout.quantized else 1)


@pytest.mark.slow
def test_the_start_up_check_finds_a_wrong_fp8_kernel(tmp_path):
    wrong = on_this_cpu(WrongInFp8)
    config = EngineConfig(
        qwen3(tmp_path, "bfloat16").published, max_num_seqs=1, max_num_batched_tokens=16, kernels=wrong.name
    )
    with pytest.raises(ConfigError, match=r"start-up check failed.*matmul of \S+ FP8"):
        Engine(config, wrong)


EXPERTS, WIDTH, HIDDEN, NAME = 3, 96, 64, "model.layers.0.mlp"
GATE_UP = f"{NAME}.experts.gate_up_proj"


def fused(weights):
    return {GATE_UP: weights}, experts_together(NAME, EXPERTS, WIDTH, HIDDEN)[0]


def apart(weights):
    tensors = {
        f"{NAME}.experts.{expert}.{part}_proj.weight": half
        for expert, both in enumerate(weights)
        for part, half in zip(("gate", "up"), np.split(both, 2), strict=True)
    }
    return tensors, fused(weights)[1]


def interleaved(weights):
    tensor = weights.reshape(EXPERTS, 2, WIDTH, HIDDEN).transpose(0, 3, 2, 1).reshape(EXPERTS, HIDDEN, -1)
    return {GATE_UP: np.ascontiguousarray(tensor)}, Together(GATE_UP, tensor.shape, 0, True, True)


def fp8(scale_dtype):
    return Fp8(block=BLOCK), lambda tensors: to_fp8(tensors, BLOCK, scale_dtype=scale_dtype)


def fp8_with_scales_in_bytes(tensors):
    packed, plain = to_fp8(tensors, BLOCK, scale_dtype=E8M0)
    return {name: it.view(np.uint8) if it.dtype == E8M0 else it for name, it in packed.items()}, plain


@pytest.mark.parametrize(
    ("arrange", "format", "quantise"),
    [
        (interleaved, DENSE, lambda tensors: (tensors, tensors)),
        (interleaved, Mxfp4(), to_mxfp4),
        (interleaved, *fp8(ml_dtypes.bfloat16)),
        (fused, *fp8(E8M0)),
        (apart, Fp8(block=BLOCK), fp8_with_scales_in_bytes),
    ],
)
def test_each_device_gets_its_part_of_a_stack_however_that_is_saved(tmp_path, arrange, format, quantise):
    shape = (EXPERTS, 2 * WIDTH, HIDDEN)
    tensors, source = arrange(np.random.default_rng(0).normal(size=shape).astype(ml_dtypes.bfloat16))
    packed, plain = quantise(tensors)
    places, _ = arrange(np.arange(np.prod(shape)).reshape(shape))
    weights = np.empty(shape, ml_dtypes.bfloat16)
    for name in plain:
        weights.flat[places[name].ravel()] = plain[name].ravel()

    experts, width = Partition(4, expert=2).experts(EXPERTS, WIDTH, 32)
    layer = Stacked(StoredStack(source, experts, (width, width), Axis(HIDDEN)), 1)
    Storage(format, tensors=frozenset(packed)).assign(layer)
    assert layer.weight.get_value().shapes == {name: each.shape for name, each in packed.items()}
    (mesh,) = stage_meshes(MeshSpec(tensor=2, expert=2), jax.devices())
    write_files(tmp_path, {"vocab_size": 320, "eos_token_id": 0}, packed, shards=1)
    with contextlib.closing(open_tensors(tmp_path)) as saved:
        stack = load_stage(layer, mesh, on_this_cpu(), CODED, saved, lambda _: None).weight.get_value()
    assert stack.quantized == (format != DENSE)
    for device in range(4):
        own = jax.tree.map(lambda array, at=device: np.split(np.asarray(array), 4)[at], stack)
        rows = np.concatenate([width.indices(device), WIDTH + width.indices(device)])
        for member, expert in enumerate(experts.indices(device)):
            assert (
                np.asarray(unweight.decode_member(own, member)).tobytes() == weights[expert, rows].tobytes()
            )


def quantised_names(config):
    stored = declared(Decoder(read_config(config), Partition()))
    return {name.removesuffix("_scale_inv") for each in stored for name in each.shapes if "scale_inv" in name}


@pytest.mark.parametrize(
    ("listed", "left"),
    [
        ([], ()),
        (["model.language_model.layers.1.self_attn"], (".1.self_attn.",)),
        (["model.layers.*.mlp.shared_experts", "o_proj"], ("shared_experts", "o_proj")),
        (["model.layers.0.mlp.gate"], ()),
    ],
)
def test_a_plan_takes_the_formats_from_config_json(tmp_path, listed, left):
    config, tensors = contents(write_mixture(tmp_path, "deepseek_v3"))
    config["quantization_config"] = fp8_config((4, 4), modules_to_not_convert=listed)
    expected = {name for name in tensors if is_projection(name) and not any(it in name for it in left)}
    assert quantised_names(config) == expected


def test_the_planner_counts_a_byte_for_an_fp8_weight(tmp_path):
    original = write_checkpoint(tmp_path / "original", hidden_size=256, intermediate_size=512)
    checkpoint, projections = in_fp8(original, (128, 128)), contents(original)[1]
    weights = sum(each.size for name, each in projections.items() if is_projection(name))
    packed, plain = (
        plan(EngineConfig(folder), Hardware.parse("1xH100"))["uncompressed"]["weight_bytes"]
        for folder in (checkpoint.published, checkpoint.reference)
    )
    assert 0.95 * weights < plain - packed <= weights


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (fp8_config(fmt="e5m2"), "fmt is 'e5m2'"),
        (fp8_config(activation_scheme="static"), "activation_scheme is 'static'"),
        (fp8_config(expert_dtype="fp4"), "expert_dtype is 'fp4'"),
        (fp8_config(weight_block_size=None), "weight_block_size is missing"),
        (fp8_config((128, 0)), r"weight_block_size is \[128, 0\]"),
        (fp8_config(modules_to_not_convert=["("]), "modules_to_not_convert is"),
        (fp8_config(modules_to_not_convert=[[]]), "modules_to_not_convert is"),
        (MXFP4, "quant_method is 'mxfp4'"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(tmp_path, settings, message):
    with pytest.raises(CheckpointError, match=message):
        read_config(contents(write_checkpoint(tmp_path))[0] | {"quantization_config": settings})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "weight_scale_inv and 7 more belongs to a quantisation"),
        (fp8_config((64, 128)), r"weight_scale_inv has the shape \(1, 1\), but config.json implies \(2, 1\)"),
    ],
)
def test_a_checkpoint_that_contradicts_its_config_is_refused(tmp_path, settings, message):
    edit_json((model := qwen3(tmp_path).published) / "config.json", quantization_config=settings)
    with pytest.raises(CheckpointError, match=message), ModelSource(model).open():
        pass


def test_codes_without_scales_are_refused(tmp_path):
    config, tensors = contents(qwen3(tmp_path).published)
    del tensors["lm_head.weight_scale_inv"]
    model = ModelSource(write_files(tmp_path / "damaged", config, tensors, shards=1))
    with pytest.raises(CheckpointError, match=r"F8_E4M3.*lm_head\.weight_scale_inv"), model.open():
        pass


def test_the_tensors_of_other_senses_and_of_draft_layers_are_skipped_in_silence(tmp_path, caplog):
    config, tensors = contents(deepseek(tmp_path).published)
    tensors |= {name.replace("layers.1.", "layers.2."): each for name, each in tensors.items()}
    tensors = {name.replace("model.", "model.language_model."): each for name, each in tensors.items()}
    for other in ("model.visual.x", "model.audio_tower.x", "model.embed_vision.x", "mtp.fc.weight_scale_inv"):
        tensors[other] = np.zeros(1, np.float32)
    folder = write_files(tmp_path / "wrapped", config | {"num_nextn_predict_layers": 1}, tensors, shards=1)
    with ModelSource(folder).open() as model:
        assert not caplog.text
        check_tensors(Decoder(model.config, Partition()), model.tensors)
    assert "no use for the tensor model.layers.2." in caplog.text
