"""Resuming: whatever has happened to the output or the input, no answer is lost and none comes twice."""

import json
import shutil
from pathlib import Path

import pytest

from infire_serve.batch.output import OutputFile

RELEASED = Path(__file__).parent / "released"
ROWS = [{"custom_id": name, "prompt": name} for name in "abc"]


@pytest.fixture
def flags(served_address):
    return ("--max-tokens", 3, "--seed", 0, "--server", served_address)


@pytest.fixture
def finished(job, flags):
    """The bytes of a job's whole output."""
    job.write(*ROWS)
    job.run(*flags, "--concurrency", 1)
    return job.output.read_bytes()


def test_a_released_output_is_still_read_and_still_written(job, flags):
    """These files never change: a job that an earlier release began must resume."""

    def shape(value):
        if isinstance(value, dict):
            return {name: shape(item) for name, item in value.items()}
        return [shape(item) for item in value] if isinstance(value, list) else type(value)

    shutil.copy(RELEASED / "input.jsonl", job.input)
    shutil.copy(RELEASED / "output.jsonl", job.output)
    released = job.lines()
    assert "already has 5 of 5 rows" in job.run(*flags)
    assert job.output.read_bytes() == (RELEASED / "output.jsonl").read_bytes()
    job.output.unlink()
    job.run(*flags)
    written = job.lines()
    for body in (line["response"]["body"] for line in written.values() if line["error"] is None):
        del body["system_fingerprint"], body["usage"]["completion_tokens_details"]  # added since
    assert shape(written) == shape(released)


def test_a_released_output_with_no_fingerprint_is_completed(job, flags):
    shutil.copy(RELEASED / "input.jsonl", job.input)
    lines = (RELEASED / "output.jsonl").read_bytes().splitlines(keepends=True)
    answer = next(line for line in lines if json.loads(line)["error"] is None)
    job.output.write_bytes(answer)
    job.run(*flags)
    assert job.output.read_bytes().startswith(answer) and len(job.lines()) == 5


@pytest.mark.parametrize(("whole", "more"), [(0, 3), (0, 40), (1, 0), (2, 1), (2, 200), (3, -1)])
def test_a_torn_last_line_is_written_again(job, flags, finished, whole, more):
    texts, kept = job.texts(), b"".join(finished.splitlines(keepends=True)[:whole])
    job.output.write_bytes(finished[: len(kept) + more])
    job.run(*flags)
    assert job.output.read_bytes().startswith(kept) and job.texts() == texts


def test_an_output_that_an_editor_or_a_power_cut_has_touched_resumes(job, flags, finished):
    first, second, _ = finished.splitlines()
    kept = b"\xef\xbb\xbf" + first + b"\r\n" + second + b"\r\n"
    job.output.write_bytes(kept + b"\0" * 99)
    job.run(*flags)
    assert json.loads(job.output.read_bytes().removeprefix(kept))["custom_id"] == "c"


def test_rows_may_be_added_and_moved(job, flags, finished):
    job.write({"custom_id": "d", "prompt": "d"}, *reversed(ROWS))
    job.run(*flags)
    assert json.loads(job.output.read_bytes().removeprefix(finished))["custom_id"] == "d"


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        ([ROWS[0], {"custom_id": "b", "prompt": "new"}, ROWS[2]], [], "'b', but line 2 of the input"),
        (ROWS, ["--temperature", 0], "or a flag"),
        (ROWS[1:], [], "'a', but the input lacks it"),
    ],
)
def test_answers_to_other_requests_stop_the_job_and_stay(job, flags, finished, rows, more, message):
    job.output.write_bytes(torn := finished + b'{"id')
    job.write(*rows)
    assert message in job.run(*flags, *more, status=1)
    assert job.output.read_bytes() == torn


@pytest.mark.parametrize(
    "content",
    [
        "my notes",
        '{"a": 1}',
        "\0\0\0",
        '{"id":"vllm-1","custom_id":"a","response":{"status_code":400,"body":{}},"error":null}\n',
        "{ours}a note at the end",
        '{"id":"infire-\n{ours}',
        '{ours}{"my": "note at the end"}',
    ],
)
def test_a_file_that_is_not_ours_is_left_as_it_is(job, flags, finished, content):
    job.output.write_bytes(before := content.encode().replace(b"{ours}", finished))
    assert "was not written by `infire batch`" in job.run(*flags, status=1)
    assert job.output.read_bytes() == before


@pytest.mark.parametrize("newline", [b"\r", b"", b" "])
@pytest.mark.parametrize("cut", [0, 50])
def test_answers_that_have_lost_their_line_ends_are_not_taken_for_one_torn_line(
    job, flags, finished, newline, cut
):
    job.output.write_bytes(before := finished[:100] + finished[100 + cut :].replace(b"\n", newline))
    assert "was not written by `infire batch`" in job.run(*flags, status=1)
    assert job.output.read_bytes() == before


def test_a_mended_row_replaces_its_error_and_others_wait_for_the_flag(job, flags, tmp_path):
    empty = {"custom_id": "empty", "prompt": ""}
    job.write(ROWS[0], "{", {"custom_id": "c", "prompt": "c", "top_p": 7}, empty)
    job.run(*flags)
    job.output.chmod(0o640)
    before = job.lines()
    job.write(*ROWS, empty)
    assert "dropping 2 error rows" in job.run(*flags)
    assert {name: text is not None for name, text in job.texts().items()} == dict.fromkeys("abc", True) | {
        "empty": False
    }
    assert "dropping 1 error rows" in job.run(*flags, "--retry-errors")
    assert [job.lines()[name] for name in ("a", "empty")] == [before["a"], before["empty"]]
    assert job.output.stat().st_mode & 0o777 == 0o640 and len(list(tmp_path.iterdir())) == 2


def test_a_second_job_is_kept_out_also_after_the_first_has_replaced_the_file(job, flags, finished):
    with OutputFile(str(job.output)) as first:
        assert "another job is writing" in job.run(*flags, status=1)
        first.keep_only(lambda entry: True)
        assert "another job is writing" in job.run(*flags, status=1)
    assert job.output.read_bytes() == finished
