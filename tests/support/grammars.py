"""A tokenizer with tokens of many lengths for random models, and seeded JSON schemas of many kinds."""

import json
import random

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END, MARKS = 0, ["<|end|>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = (
    "{% for tool in tools or () %}<tool_call>{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}{{ m.role }}:{{ m.content }}<|end|>{% endfor %}assistant:"
)
WORDS = ["name", "age", "city", "colour", "größe", "東京", "a/b", 'say "hi"', "tags", "id", "is_open", "price"]
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "colour": {"enum": ["red", "green"]},
        "age": {"type": "integer", "minimum": 1, "maximum": 99},
    },
    "required": ["name", "colour", "age"],
}


def add_tokenizer(folder, template=TEMPLATE):
    """It has about 400 tokens. A model with more has a padded vocabulary."""
    draw = random.Random(0)
    values = [*WORDS, 12, 3.5, True, None, [1, "red"], {"id": "green"}]
    corpus = [json.dumps({draw.choice(WORDS): draw.choice(values) for _ in range(3)}) for _ in range(200)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, special_tokens=MARKS, show_progress=False)
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": MARKS[END], "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def token_texts(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    return [tokenizer.decode([token], skip_special_tokens=False) for token in range(tokenizer.get_vocab_size())]


def random_schema(seed):
    draw = random.Random(seed)
    schema = _compound(draw, 2, ["#/$defs/leaf"]) if seed % 8 else _scalar(draw)
    if seed % 10 == 3:
        children = {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}
        schema = {"type": "object", "properties": {"value": schema, "children": children}, "required": ["value"]}
    return {**schema, "$defs": {"leaf": _scalar(draw)}, "title": f"Schema {seed}"}


def _scalar(draw):
    low = draw.randint(-50, 50)
    return draw.choice(
        [
            {"type": "string"},
            {"type": "string", "minLength": draw.randint(0, 3), "maxLength": draw.randint(3, 9)},
            {"type": "string", "pattern": draw.choice(["^[A-Z]{2}-[0-9]{3}$", "^(ab|é)+$", r"^\d\.\d$"])},
            {"type": "string", "format": draw.choice(["date", "time", "ipv4", "uuid", "color"])},
            {"type": "integer"},
            {"type": "integer", "minimum": low, "maximum": low + draw.randint(0, 500)},
            {"type": "integer", "multipleOf": draw.choice([2, 5, 7]), "exclusiveMinimum": 0, "maximum": 999},
            {"type": "number", "minimum": low / 4, "exclusiveMaximum": low / 4 + 2.5},
            {"type": "boolean"},
            {"type": ["integer", "null"], "default": None},
            {"enum": draw.sample([*WORDS, 1, 2.5, None, [1], {"a": "b"}], 3)},
            {"const": draw.choice(WORDS)},
        ]
    )


def _compound(draw, depth, references):
    def part():
        if draw.random() < 0.15:
            return {"$ref": draw.choice(references)}
        return _compound(draw, depth - 1, references) if depth > 1 and draw.random() < 0.4 else _scalar(draw)

    def record(**first):
        properties = first | {key: part() for key in draw.sample(WORDS, draw.randint(1, 3))}
        required = [key for key in properties if key in first or draw.random() < 0.7]
        return {"type": "object", "properties": properties, "required": required}

    kinds = [
        record,
        record,
        lambda: {**record(), "additionalProperties": False},
        lambda: {"type": "object", "additionalProperties": part(), "maxProperties": 2},
        lambda: {"type": "array", "items": part(), "minItems": draw.randint(0, 2), "maxItems": 3},
        lambda: {"type": "array", "prefixItems": [part(), part()], "items": False},
        lambda: {"anyOf": [part(), part()]},
        lambda: {"oneOf": [record(kind={"const": "cat"}), record(kind={"const": "dog"})]},
        lambda: {"allOf": [record(), {"properties": {"extra": part()}, "required": ["extra"]}]},
    ]
    return draw.choice(kinds)()
