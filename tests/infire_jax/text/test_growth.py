"""Work grows no faster than a chat or a reply. It is counted in lines run, or in bytes that a step takes."""

import dataclasses

import pytest

from infire_jax import InvalidRequest, SamplingParams
from infire_jax.errors import ContextLengthExceeded
from infire_jax.frontend.prompts import read_chat
from infire_jax.text import chat_template
from infire_jax.text.calls import parser as parsing
from infire_jax.text.calls.formats import FORMATS
from infire_jax.text.calls.parser import CallParser
from infire_jax.text.chat.writer import _shown_by_id
from infire_jax.text.detokenizer import Detokenizer
from infire_jax.text.reply import ReplyReader
from infire_jax.text.stop_strings import StopStrings
from infire_jax.text.thinking import Splitter, Thinking
from infire_jax.text.tokenizer import Tokenizer
from tests.chats import Frontend
from tests.counting import lines_run, traced_memory
from tests.infire_jax.text.test_detokenizer import DECODERS, write_sentencepiece

QWEN = next(each for each in FORMATS if each.name == "qwen")
USER = {"role": "user", "content": "x"}


def bytes_of_a_late_push(reader, start, piece):
    reader.push(start)
    for _ in range(1000):
        reader.push(piece)
    with traced_memory() as memory:
        reader.push(piece)
        return memory()[1]


@pytest.mark.parametrize(
    ("start", "piece"), [("<tool_call>", "word " * 20), ("", " " * 100), ("Hi", "\n" * 100)]
)
def test_the_call_parser_does_not_copy_what_it_holds_for_each_token(start, piece):
    assert bytes_of_a_late_push(CallParser(QWEN, {}, ["f"]), start, piece) < 20_000


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [("", "a", ("", "_a")), ("<think>a", "b", ("a_b", "")), ("<think>a", "</think> b", ("a", "b"))],
)
def test_whitespace_that_may_come_before_a_mark_is_not_read_again(start, end, expected):
    form = Thinking("<think>", "</think>", "", "start")
    assert bytes_of_a_late_push(Splitter.of(form), start, " " * 100) < 20_000
    splitter = Splitter.of(form)
    pieces = [splitter.push(piece) for piece in (start, *" \n" * 50)]
    splitter.fork().push(" ")
    thought, answer = map("".join, zip(*pieces, splitter.push(end), splitter.finish(), strict=True))
    assert (thought, answer) == tuple(text.replace("_", " \n" * 50) for text in expected)


def test_a_reply_that_is_full_of_markers_is_read_a_bounded_number_of_times():
    def lines(markers):
        parser = CallParser(QWEN, {}, ["f"])
        parser.push("<tool_call>" * markers)
        with lines_run() as counter:
            assert parser.finish() == ("<tool_call>" * markers, [])
        return counter.count

    lines(1)
    assert lines(10 * parsing.MAX_ATTEMPTS) < 1.1 * lines(parsing.MAX_ATTEMPTS)


def test_calls_in_a_row_count_as_one_attempt():
    call, most = '<tool_call>{"name": "f"}</tool_call>', parsing.MAX_ATTEMPTS
    for reply, count in [
        (call * 2 * most, 2 * most),
        (f"{call}." * most, most),
        (f"{call}." * (most + 1), most),
    ]:
        parser = CallParser(QWEN, {}, ["f"])
        parser.push(reply)
        assert len(parser.finish()[1]) == count


def test_a_plain_token_takes_a_few_lines(tiny_model):
    tokenizer = Tokenizer(tiny_model)
    reader, stops = ReplyReader(tokenizer, Detokenizer(tokenizer)), StopStrings(())
    reader.push(ord("a"))
    with lines_run() as counter:
        text = stops.push(reader.push(ord("a")).text)
    assert text == "a" and counter.count < 25


def test_a_sample_does_not_read_a_long_prompt_as_it_starts(tmp_path):
    write_sentencepiece(tmp_path, DECODERS["llama 2"])
    tokenizer, prompt = Tokenizer(tmp_path), (0,) * 10**5
    with lines_run() as counter:
        Detokenizer(tokenizer, prompt)
    assert counter.count < 100


def test_many_system_messages_that_the_template_has_no_role_for_take_linear_work(tiny_model):
    model = Frontend(tiny_model, "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}")

    def lines(count):
        with lines_run() as counter:
            model.ids([{"role": "system", "content": "y"}, USER] * count)
        return counter.count

    lines(1)
    assert lines(600) < 10.5 * lines(60)


def test_calls_that_are_shown_by_their_ids_are_found_in_one_pass():
    class Shown(str):
        read = 0

        def find(self, part, start=0):
            Shown.read += (found := super().find(part, start)) - start
            return found

    calls = [{"id": f"f:{number};", "function": {"name": "f"}} for number in range(1000)]
    lost, shown = {f"call0x{number}" for number in range(1000)}, Shown("".join(call["id"] for call in calls))
    assert _shown_by_id([{"tool_calls": calls}], lost, shown) == lost and Shown.read < len(shown)


REPEATS = "{% for m in messages %}{{ m.content }}{{ preamble }}{% endfor %}"


def test_a_template_that_multiplies_its_input_is_stopped_at_the_limit(tiny_model):
    template = chat_template.ChatTemplate(REPEATS, {})
    assert len(template.render([USER] * 128, preamble="a" * (2**17 - 1))) == 2**24
    with pytest.raises(InvalidRequest, match="writes more than 16777216 characters"):
        template.render([USER] * 127 + [USER | {"content": "xx"}], preamble="a" * (2**17 - 1))
    with traced_memory() as memory, pytest.raises(InvalidRequest, match="writes more than"):
        Frontend(tiny_model, REPEATS).ids([USER] * 1000, chat_template_kwargs={"preamble": "a " * 10**5})
    assert memory()[1] < 2**26


def test_a_template_that_reads_all_messages_for_each_is_stopped_at_the_limit(monkeypatch):
    monkeypatch.setattr(chat_template, "MAX_LOOKUPS", 100)
    source = "{% for _ in messages %}{% for m in messages %}{{ m['content'] }}{% endfor %}{% endfor %}"
    template = chat_template.ChatTemplate(source, {})
    with pytest.raises(InvalidRequest, match="takes more than 100 steps"):
        template.render([USER] * 11)
    assert template.render([USER] * 10) == "x" * 100


@pytest.mark.parametrize(
    ("template", "options"),
    [
        (REPEATS, {"chat_template_kwargs": {"preamble": "z " * 500}}),
        ("{% for m in messages %}{{ m.content }}" + "z " * 500 + "{% endfor %}", {}),
    ],
    ids=["a variable", "a long frame"],
)
def test_a_short_chat_that_renders_far_too_long_is_not_tokenized(tiny_model, monkeypatch, template, options):
    model = Frontend(tiny_model, template)
    monkeypatch.setattr(model.tokenizer, "encode_rendered", lambda rendered: pytest.fail("tokenized"))
    validator = dataclasses.replace(model.validator, max_model_len=25_000)
    with pytest.raises(ContextLengthExceeded, match="it has 200200 characters"):
        validator.validate(read_chat([USER] * 200, **options), SamplingParams())
