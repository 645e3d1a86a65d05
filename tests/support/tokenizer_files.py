"""A byte-level tokenizer with a BOS token and a chat template, for a vocabulary of 257."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS = 256
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}\n{{ m.role[0] }}:{{ m.content }};{% endfor %}\n"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def add_tokenizer(folder, template=TEMPLATE):
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
