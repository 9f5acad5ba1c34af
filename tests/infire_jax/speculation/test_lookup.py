from hypothesis import given
from hypothesis import strategies as st

from infire_jax.contracts.engine import Request, Sampling
from infire_jax.runner.masks import Masks
from infire_jax.runner.penalties import Penalties
from infire_jax.scheduler.sequence import Sequence
from infire_jax.speculation.lookup import LONGEST, Lookup, Match


def drafts_after(prompt, reply, count, stop_ids=b""):
    sequence, lookup = (
        Sequence(Request("", tuple(prompt), Sampling(99, 0, stop_ids=frozenset(stop_ids))), 0, print),
        Lookup(),
    )
    sequence.tokens.extend(reply)
    return bytes(lookup.draft({sequence: count}, Penalties(), Masks())[sequence])


@given(
    st.lists(st.sampled_from([0, 1, 0xD800, 200_000]), min_size=1, max_size=100),
    st.integers(1, 100),
    st.integers(1, 80),
)
def test_a_match_is_the_longest_earlier_occurrence_of_the_end(tokens, prompt_length, stride):
    match = Match()
    for end in range(min(prompt_length, len(tokens)), len(tokens) + 1, stride):
        match.follow(text := tokens[:end], min(prompt_length, end))
        lengths = [n for n in range(1, LONGEST + 1) for at in range(n, end) if text[at - n : at] == text[-n:]]
        assert match.length == max(lengths, default=0)
        assert text[match.source - match.length : match.source] == text[end - match.length :]
        assert match.source < end


def test_a_copy_resumes_after_an_edit_rather_than_at_the_latest_match():
    assert drafts_after(b"the quick red fox, a dog; ", b"the quick rat ", 3) == b"fox"


def test_a_cycle_goes_round_and_a_draft_ends_before_a_stop_id():
    assert drafts_after(b"xabcab", b"", 7) == b"cabcabc"
    assert drafts_after(b"abc.de", b"a", 4, stop_ids=b".") == b"bc"
    assert drafts_after(b"abc", b"d", 4) == b""
