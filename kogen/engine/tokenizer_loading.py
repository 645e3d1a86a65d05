"""Loads a model's tokenizer while its kernel compiles, and checks it before the weights are loaded."""

from __future__ import annotations

import threading
from concurrent.futures import Future
from pathlib import Path

from kogen.engine.prompts import Prompt, PromptEncoder, is_chat, no_tokenizer
from kogen.errors import CheckpointError
from kogen.models.source import Model
from kogen.text.files import ChatTemplate, TokenizerFiles, read_tokenizer_files
from kogen.text.tokenizer import NoTokenizer, Tokenizer, no_template


class TokenizerLoading:
    """Creating it reads the files, and so refuses those that are past a limit. `start` does the slow part."""

    def __init__(self, model: Model, template: ChatTemplate | None = None) -> None:
        self._model, self._template = model, template
        self._files = read_tokenizer_files(model.text_folder) if model.text_folder else None
        self._future: Future[Tokenizer | None] | None = None
        if template and not self._files:
            raise no_tokenizer("a chat template needs", model.name)

    def start(self) -> Future[Tokenizer | None]:
        if self._future is None:
            self._future = future = Future[Tokenizer | None]()
            if self._files and self._model.text_folder:
                given = (future, self._model.text_folder, self._files)
                # As a daemon, it does not delay the exit if something else is refused meanwhile.
                threading.Thread(target=self._load, args=given, name="kogen-tokenizer", daemon=True).start()
            else:
                future.set_result(None)
        return self._future

    def result(self) -> Tokenizer | None:
        return self.start().result()

    def check_early(self, prompt: Prompt, context: int) -> None:
        """Refuses a prompt before anything is compiled. It waits for the tokenizer only if the prompt may not fit."""
        if is_chat(prompt) and self._files and not (self._template or self._files.may_have_template):
            raise no_template(self._model.name)
        if not self._files or len(str(prompt)) >= context:
            PromptEncoder(self._model, self.result(), context).encode(prompt)

    def check(self, prompt: Prompt | None, context: int, draft: Model | None) -> Tokenizer | None:
        """The tokenizer, once it is known to suit the model, the draft model and the prompt."""
        drafts_own = TokenizerLoading(draft).result() if draft and self._files else None
        tokenizer = self.result()
        if draft and tokenizer and drafts_own and (token := tokenizer.first_difference(drafts_own)):
            raise CheckpointError(
                f"{draft.name} cannot draft for {self._model.name}: their tokenizers give {token!r} different ids; "
                "choose a draft model of the same family"
            )
        encoder = PromptEncoder(self._model, tokenizer, context)
        if self._template:
            encoder.need_tokenizer("a chat template needs").template_inputs(self._template.source)
        if prompt is not None:
            encoder.encode(prompt)
        return tokenizer

    def _load(self, future: Future[Tokenizer | None], folder: Path, files: TokenizerFiles) -> None:
        try:
            future.set_result(Tokenizer(folder, self._model.name, self._template, files))
        except NoTokenizer:
            future.set_result(None)
        except BaseException as error:
            future.set_exception(error)
