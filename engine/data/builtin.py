"""A seeded, endless source of word problems that take two or three operations, or four or five if they are hard."""

import itertools
from collections.abc import Callable, Iterator
from random import Random

from branchwise.engine.problem import Problem

_NAMES = ("Ava", "Ben", "Chloe", "Dev", "Elif", "Femi", "Grace", "Hugo", "Ines", "Jun", "Kofi", "Lena", "Mateo", "Noor")
_THINGS = (
    *("apples", "marbles", "stickers", "pencils", "shells", "cards", "beads", "cookies", "books", "buttons"),
    *("balloons", "candles", "lemons", "crayons", "ribbons", "magnets", "postcards", "acorns", "tickets", "plums"),
)
_HOLDERS = ("boxes", "bags", "baskets", "packs", "crates", "tins")
_GAINS = ("buys {} more", "finds {} more", "gets {} more as a gift", "wins {} more")
_LOSSES = ("gives away {}", "loses {}", "sells {}", "gives {} to a friend")
_SHARES = ("half", 2), ("a third", 3), ("a quarter", 4), ("a fifth", 5)

Story = tuple[str, int]


def builtin_problems(seed: int, hard_share: float = 0.0) -> Iterator[Problem]:
    rng, difficulty = Random(seed), Random(f"difficulty {seed}")
    seen: set[str] = set()
    for number in itertools.count():
        name, other = rng.sample(_NAMES, 2)
        stories = _HARD_STORIES if difficulty.random() < hard_share else _STORIES
        question, answer = rng.choice(stories)(rng, name, other, rng.choice(_THINGS))
        if question not in seen:
            seen.add(question)
            yield Problem(f"builtin-{number}", question, str(answer))


def _change(rng: Random, have: int) -> tuple[str, int]:
    if have > 3 and rng.random() < 0.5:
        count = rng.randint(2, have - 1)
        return rng.choice(_LOSSES).format(count), have - count
    count = rng.randint(2, 20)
    return rng.choice(_GAINS).format(count), have + count


def _ledger(rng: Random, name: str, other: str, things: str) -> Story:
    have = rng.randint(8, 60)
    sentences = [f"{name} has {have} {things}."]
    for opener in ("", "Then ", "Later ")[: rng.randint(2, 3)]:
        event, have = _change(rng, have)
        sentences.append(f"{opener}{name} {event}.")
    return f"{' '.join(sentences)} How many {things} does {name} have now?", have


def _packs(rng: Random, name: str, other: str, things: str) -> Story:
    packs, each = rng.randint(2, 9), rng.randint(3, 12)
    event, have = _change(rng, packs * each)
    start = f"{name} has {packs} {rng.choice(_HOLDERS)} with {each} {things} in each."
    return f"{start} Then {name} {event}. How many {things} does {name} have now?", have


def _sharing(rng: Random, name: str, other: str, things: str) -> Story:
    groups, each, kept = rng.randint(2, 8), rng.randint(2, 12), rng.randint(2, 15)
    start = f"{name} has {groups * each + kept} {things} and keeps {kept} of them."
    holders = rng.choice(_HOLDERS)
    return f"{start} The rest go equally into {groups} {holders}. How many {things} go into each one?", each


def _comparison(rng: Random, name: str, other: str, things: str) -> Story:
    have, gap, times = rng.randint(10, 40), rng.randint(2, 9), rng.randint(2, 5)
    relation, theirs = rng.choice(
        [
            (f"{gap} more {things} than", have + gap),
            (f"{gap} fewer {things} than", have - gap),
            (f"{times} times as many {things} as", have * times),
        ]
    )
    start = f"{name} has {have} {things}. {other} has {relation} {name}."
    return f"{start} How many {things} do they have together?", have + theirs


def _shopping(rng: Random, name: str, other: str, things: str) -> Story:
    count, price, extra = rng.randint(2, 9), rng.randint(2, 9), rng.randint(2, 25)
    start = f"{name} buys {count} {things} for {price} dollars each"
    if rng.random() < 0.5:
        item = rng.choice(("hat", "lamp", "kite", "scarf"))
        return f"{start} and a {item} for {extra} dollars. How many dollars does {name} spend?", count * price + extra
    paid = (count * price // 10 + rng.randint(1, 3)) * 10
    return f"{start} and pays with {paid} dollars. How many dollars does {name} get back?", paid - count * price


def _rate(rng: Random, name: str, other: str, things: str) -> Story:
    first, second, days = rng.randint(2, 9), rng.randint(2, 9), rng.randint(2, 7)
    verb = rng.choice(("collect", "sell", "pack"))
    start = f"Every day, {name} {verb}s {first} {things} and {other} {verb}s {second} {things}."
    return f"{start} How many {things} do they {verb} in {days} days?", (first + second) * days


def _goal(rng: Random, name: str, other: str, things: str) -> Story:
    have, given, missing = rng.randint(5, 30), rng.randint(2, 20), rng.randint(2, 25)
    event = rng.choice(("party", "school fair", "club"))
    start = f"{name} needs {have + given + missing} {things} for a {event} and already has {have}."
    return f"{start} {other} gives {name} {given} more. How many {things} does {name} still need?", missing


def _trade(rng: Random, name: str, other: str, things: str) -> Story:
    have, times, gap, given = rng.randint(12, 40), rng.randint(2, 4), rng.randint(2, 9), rng.randint(2, 9)
    relation, theirs = rng.choice([("more", have * times + gap), ("fewer", have * times - gap)])
    start = f"{other} has {gap} {relation} than {times} times as many {things} as {name}, who has {have}."
    question = f"How many more {things} does {other} now have than {name}?"
    return f"{start} {name} gives {other} {given} of them. {question}", theirs - have + 2 * given


def _market(rng: Random, name: str, other: str, things: str) -> Story:
    (share, parts), packs, kept = rng.choice(_SHARES), rng.randint(2, 6), rng.randint(2, 5)
    each, price = parts * rng.randint(3, 6), rng.randint(2, 9)
    start = f"{name} has {packs} {rng.choice(_HOLDERS)} of {each} {things}, and {other} takes {share} of the {things}."
    sale = f"{name} sells all but {kept} of the rest for {price} dollars each."
    return f"{start} {sale} How many dollars does {name} get?", (packs * each // parts * (parts - 1) - kept) * price


_Teller = Callable[[Random, str, str, str], Story]
_STORIES: tuple[_Teller, ...] = _ledger, _packs, _sharing, _comparison, _shopping, _rate, _goal
_HARD_STORIES: tuple[_Teller, ...] = _trade, _market
