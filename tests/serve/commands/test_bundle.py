import json
import shutil

import pytest

from infire_serve.cli import main
from tests.bundles import RELEASED, contents, flip
from tests.checkpoints import write_checkpoint

BUNDLE = RELEASED / "v1/llama"


@pytest.fixture
def infire(capsys):
    return lambda *arguments: (main([str(argument) for argument in arguments]), *capsys.readouterr())


def test_compress_verify_and_export_make_a_round_trip(infire, tmp_path):
    model, bundle, back = write_checkpoint(tmp_path / "model"), tmp_path / "bundle", tmp_path / "back"
    status, output, _ = infire("compress", model, bundle, "--threads", 1)
    assert status == 0 and output.startswith(f"Wrote {bundle}: 21 tensors in ")
    status, output, _ = infire("verify", bundle, "--against", model)
    assert status == 0 and f"intact and identical to {model}" in output
    assert infire("export", bundle, back)[0] == 0
    assert contents(back) == contents(model)
    for command in (["compress", model, bundle], ["export", bundle, back]):
        assert infire(*command)[0] == 1
        assert infire(*command, "--overwrite")[0] == 0


@pytest.mark.parametrize("command", [["verify"], ["inspect"], ["generate", "Hello", "--model"]])
def test_a_flipped_byte_gives_one_line_that_names_the_tensor(infire, tmp_path, command):
    damaged = shutil.copytree(BUNDLE, tmp_path / "damaged")
    flip(damaged / "weights/part-00000/0", 100)
    status, output, errors = infire(*command, damaged)
    assert (status, output) == (1, "") and "Traceback" not in errors
    assert errors.splitlines()[-1].endswith("block 0 of tensor model.embed_tokens.weight fails its checksum")


def test_inspect_prints_the_same_figures_as_a_table_or_as_json(infire):
    report = json.loads(infire("inspect", BUNDLE, "--json")[1])
    head = next(row for row in report["tensors"] if row["name"] == "lm_head.weight")
    assert (head["dtype"], head["shape"], head["bits"]) == ("BF16", [320, 64], 16)
    assert 10 < head["entropy_bits"] < head["bundle_bits"] < 11 < head["resident_bits"] <= 16
    assert report["total"]["bundle_bytes"] == (BUNDLE / "weights/part-00000/0").stat().st_size
    figures = [f"{head[name]:.2f}" for name in ("bits", "entropy_bits", "resident_bits", "bundle_bits")]
    table = [line.split() for line in infire("inspect", BUNDLE)[1].splitlines()]
    assert ["lm_head.weight", "BF16", "320x64", *figures] in table
