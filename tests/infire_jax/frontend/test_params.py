import dataclasses
import math

import numpy as np
import pytest

from infire_jax import InvalidRequest, SamplingParams
from infire_jax.rpc import inference_pb2 as pb

FIELDS = [field.name for field in dataclasses.fields(SamplingParams)]
OUT_OF_RANGE = {
    "max_tokens": [-1, 2**31, 1.5, "8"],
    "min_tokens": [-1],
    "temperature": [-0.1, 1e39, "0.5"],
    "top_p": [-0.1, 1.01],
    "top_k": [-2, 0.5],
    "min_p": [-0.1, 1.1],
    "seed": [-1, 2**64],
    "n": [0, 129],
    "stop": [[1], ["x"] * 65, "x" * 257, "\ud83c"],
    "stop_token_ids": [[-1], [1.0], [True], 5, "5", range(1025)],
    "ignore_eos": [1, "false"],
    "repetition_penalty": [0, -1, 1e-45, 1e39],
    "presence_penalty": [2.1, -2.1],
    "frequency_penalty": [2.1, -2.1],
    "logit_bias": [{-1: 1}, {"5": 1}, {5: 101}, {5: math.nan}, {5: -math.inf}, dict.fromkeys(range(1025), 1)],
    "logprobs": [-1, 21],
    "prompt_logprobs": [-1, 21],
    "json_schema": ["[]", "true", {1: 2}, {"a": {1}}, " " * 2**21],
    "json_object": [1, "true"],
    "regex": ["a" * 8193, "\ud83c"],
    "choices": [[], "ab", ["a"] * 1025, ["a" * 1025]],
    "skip_special_tokens": [0, "false"],
    "add_special_tokens": [0, "false"],
    "cache_salt": [5, "\ud83c"],
}


@pytest.mark.parametrize("name", FIELDS)
def test_a_bad_value_is_refused_by_name(name):
    never_valid = [math.nan, math.inf, -math.inf, np.float32("nan"), 10**5000, 1j, b"1", object(), [None]]
    flags = (
        []
        if name in ("ignore_eos", "json_object", "skip_special_tokens", "add_special_tokens")
        else [True, np.True_]
    )
    for value in [*OUT_OF_RANGE[name], *never_valid, *flags]:
        with pytest.raises(InvalidRequest, match=name) as refusal:
            SamplingParams(**{name: value})
        assert refusal.value.param == name


def test_min_tokens_may_not_exceed_max_tokens():
    with pytest.raises(InvalidRequest, match=r"min_tokens \(3\) is above max_tokens \(2\)"):
        SamplingParams(min_tokens=3, max_tokens=2)


def test_numpy_values_become_plain_ones():
    params = SamplingParams(
        seed=np.uint64(2**64 - 1),
        top_p=np.float32(0.5),
        stop_token_ids=np.array([3]),
        logit_bias={np.int32(4): np.float16(1)},
    )
    plain = SamplingParams(seed=2**64 - 1, top_p=0.5, stop_token_ids=[3], logit_bias={4: 1.0})
    assert repr(params) == repr(plain)


def test_later_changes_to_the_caller_s_lists_do_not_get_past_the_checks():
    stop, bias = ["a"], {1: 1.0}
    params = SamplingParams(stop=stop, logit_bias=bias)
    stop.append("")
    bias[1] = math.nan
    assert (params.stop, params.logit_bias) == (("a",), {1: 1.0})


def test_the_proto_has_the_same_fields_and_tells_unset_from_zero():
    fields = pb.SamplingParams.DESCRIPTOR.fields
    assert [field.name for field in fields] == FIELDS
    assert all(field.has_presence or field.is_repeated for field in fields)
