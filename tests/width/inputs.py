"""Seeded random text and JSON."""

import json
import random
from functools import cache
from typing import Any

ALPHABETS = [
    *["etaoinshrdlucmfwypvbgkqjxz"] * 6,
    "äöüéèñçøåß",
    "абвгдежзиклмнопрст",
    "日本語の文章漢字",
    "😀🚀🌍🧪",
    '"\\/<>&{}%0123456789',
]
generator = random.Random(1)
WORDS = [
    "".join(generator.choices(generator.choice(ALPHABETS), k=generator.randint(2, 9)))
    for _ in range(20_000)
]


def generate_text(word_count: int = 12) -> str:
    """The first word keeps the text from being parsed as a command-line option or as JSON."""
    return " ".join(["Note", *generator.choices(WORDS, k=word_count)])


def generate_value(depth: int) -> Any:
    match generator.randrange(6 if depth else 4):
        case 0:
            return generator.choice([None, True, False])
        case 1:
            return generator.choice([generator.randrange(10**9), generator.random()])
        case 2 | 3:
            return generate_text(2) + generator.choice(["", "\n", "\t"])
        case 4:
            return [generate_value(depth - 1) for _ in range(generator.randrange(5))]
        case _:
            return {key: generate_value(depth - 1) for key in generator.choices(WORDS, k=3)}


def generate_records(count: int) -> list[dict[str, Any]]:
    """Each is about 250 bytes, and has a unique `text`."""
    return [{"text": generate_text(), "details": generate_value(4)} for _ in range(count)]


@cache
def generate_document(kilobytes: int) -> dict[str, Any]:
    return {"records": generate_records(kilobytes * 4)}


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def collect_strings(value: Any) -> set[str]:
    """Returns the strings of a JSON value, except its keys."""
    values = [value]
    for item in values:
        if type(item) is list:
            values += item
        elif type(item) is dict:
            values += item.values()
    return {item for item in values if type(item) is str}
