"""Small tokenizers of each kind, saved in the forms that transformers reads."""

import io
import json

import sentencepiece
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

MARKS = ["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<|tool|>"]
NO_MARKS = ["<table>", "zebra"]
CORPUS = ["the user said hello to the assistant, and the system started to think: is it the end?"] * 4
ALPHABET = [chr(code) for code in range(33, 127)] + list("é東")
# It assembles one mark, looks for another in every message, trims, and writes JSON.
TEMPLATE = """\
{%- if tools %}<|im_start|>system
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for document in documents or [] %}{{ document.title }}{{ document.text }}{% endfor %}
{%- for m in messages %}
{%- set text = m.content if m.content is string else m.content | map(attribute='text') | map('trim') | join %}
{{- '<|' + m.role + '|>' if m.role == 'tool' else '<|im_start|>' + m.role }}{{ ' ' + m.name if m.name }}
{{ text.split('</think>')[-1] if not loop.last else text }}
{%- for call in m.tool_calls %}<think>{{ call.id }}{{ call.function | tojson }}</think>{% endfor %}
{{- m.tool_call_id }}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


def _byte_level():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.post_processor = processors.ByteLevel(trim_offsets=True)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return backend


def _save_json(backend, folder, tokens):
    backend.add_tokens(tokens)
    backend.save(str(folder / "tokenizer.json"))
    return {"tokenizer_class": "PreTrainedTokenizerFast"}


def _declared(tokens, first):
    described = ({"content": token.content, **token.__getstate__()} for token in tokens)
    return {"added_tokens_decoder": {str(number): token for number, token in enumerate(described, first)}}


def byte_level(folder, tokens):
    return _save_json(_byte_level(), folder, tokens)


def normalising(folder, tokens):
    backend = _byte_level()
    backend.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Replace("\u200b", "")])
    return _save_json(backend, folder, tokens)


def only_in_settings(folder, tokens):
    backend = _byte_level()
    backend.enable_truncation(4)
    backend.enable_padding(length=64, pad_token="!")
    return _save_json(backend, folder, []) | _declared(tokens, backend.get_vocab_size())


def vocab_and_merges(folder, tokens):
    backend = _byte_level()
    backend.model.save(str(folder))
    added = {token.content: number for number, token in enumerate(tokens, backend.get_vocab_size())}
    (folder / "added_tokens.json").write_text(json.dumps(added))
    special = [token.content for token in tokens if token.special]
    (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": special}))
    return {"tokenizer_class": "Qwen2Tokenizer"}


def sentence_piece(folder, tokens):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 400, "byte_fallback": True, "hard_vocab_limit": False}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=3, num_threads=1, **options
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    size = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).vocab_size()
    return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False} | _declared(tokens, size)


def unigram(folder, tokens):
    """Its base vocabulary has the marks too, and prefers them."""
    pieces = [("<unk>", 0.0), *((token.content, 0.0) for token in tokens)]
    pieces += [(piece, -5.0) for piece in ("▁", "\n", "▁the", "user", *ALPHABET)]
    backend = Tokenizer(models.Unigram(pieces, 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace(prepend_scheme="first")
    return _save_json(backend, folder, tokens) | {"unk_token": "<unk>"}


def prepending(folder, tokens):
    """As Llama 2's was first published: the normaliser puts a space before the text."""
    pieces = ["<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256)), *ALPHABET, "▁t"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [("▁", "t")], unk_token="<unk>", byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return _save_json(backend, folder, tokens)


def word_piece(folder, tokens):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", *ALPHABET, *(f"##{one}" for one in ALPHABET)]
    (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
    return {"tokenizer_class": "BertTokenizer", "do_lower_case": True} | _declared(tokens, len(pieces))


def in_python(folder, tokens):
    return {"tokenizer_class": "ByT5Tokenizer", "extra_ids": 0} | _declared(tokens, 259)


KINDS = [byte_level, normalising, only_in_settings, vocab_and_merges]
KINDS += [sentence_piece, prepending, unigram, word_piece, in_python]
TEMPLATE_FORMS = ["settings", "file", "list", "folder"]


def save_tokenizer(folder, kind=byte_level, template=TEMPLATE, form="settings", marks=MARKS, settings=(), **flags):
    """`flags` are those of the marks. In the forms that name templates, the one for tools starts with a T."""
    flags = {"special": True, "normalized": False, **flags}
    tokens = [AddedToken(mark, **flags) for mark in marks] + [AddedToken(text) for text in NO_MARKS]
    saved = kind(folder, tokens) | dict(settings)
    if form == "settings":
        saved["chat_template"] = template
    elif form == "list":
        named = {"default": template, "tool_use": "T" + template}
        saved["chat_template"] = [{"name": name, "template": source} for name, source in named.items()]
    else:
        (folder / "chat_template.jinja").write_text(template)
    if form == "folder":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text("T" + template)
    (folder / "tokenizer_config.json").write_text(json.dumps(saved))
    return folder
