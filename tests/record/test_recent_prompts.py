import random

from treeplay.record.lines import RecentPrompts
from treeplay.traces.infer.prompts import Piece


def prompt(words):
    return [Piece("user", word.encode(), len(word)) for word in words]


def test_a_prompt_extends_the_first_request_that_has_its_longest_prefix():
    recent = RecentPrompts()
    for number, words in enumerate(["ab", "abcd", "abx"], 1):
        recent.add(recent.find(prompt(words))[0], number)
    found = [recent.find(prompt(words))[1] for words in ["abcde", "abz", "abxy", "ba"]]
    assert found == [(2, 4), (1, 2), (3, 3), None]


def test_a_full_table_forgets_but_never_returns_a_request_with_another_prefix():
    recent, rng, sent, found = RecentPrompts(slots=16), random.Random(0), [], 0
    for number in range(500):
        words = rng.choices("abc", k=rng.randint(1, 6))
        prefixes, earlier = recent.find(prompt(words))
        if earlier:
            found += 1
            assert sent[earlier[0]][: earlier[1]] == words[: earlier[1]]
        recent.add(prefixes, number)
        sent.append(words)
    assert 100 < found < 490
