"""lm-evaluation-harness scores a local task through the server, and gets the log-likelihoods of transformers."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from checkpoints import copy_with
from runners import split_options
from servers import serving
from tokenizer_files import BOS, add_tokenizer

from kogen.bench.accuracy import judge
from kogen.serve.local import LocalBackend

pytestmark = [pytest.mark.full, pytest.mark.usefixtures("few_blocks")]
# The first questions share a prefix, and each is asked once for each answer, so a prefix cache could skip tokens.
QUESTIONS = ["The sky is", "The sea is", "Snow is", "2 + 2 =", "Où est-il?", "A cat says", "Up, not", "One, two,"]
ANSWERS = [" blue", " 4", " là"]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


class Reference:
    def __init__(self, folder, dtype):
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)

    def read(self, text):
        """Its tokens, and the log-probabilities after each."""
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        with torch.no_grad():
            return ids, self._model(torch.tensor([ids])).logits[0].double().log_softmax(-1)

    def likeliest(self, question):
        """The next token's text, if that is a whole character."""
        text = self._tokenizer.decode(self.read(question)[1][-1].argmax())
        return [text] if text.isascii() else []

    def score(self, question, answer):
        """The answer's log-likelihood, and whether greedy decoding gives it."""
        known, (ids, logprobs) = len(self.read(question)[0]), self.read(question + answer)
        rows = logprobs[known - 1 : -1]
        return rows[range(len(rows)), ids[known:]].sum().item(), rows.argmax(-1).tolist() == ids[known:]


def write_task(folder, documents):
    (folder / "data.jsonl").write_text("".join(json.dumps(document) + "\n" for document in documents))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "data.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "answers",
        "doc_to_target": 0,
        "target_delimiter": "",
        "metric_list": [{"metric": "acc"}],
    }
    (path := folder / "local.yaml").write_text(json.dumps(task))
    return path


def test_the_log_likelihoods_are_those_of_transformers(tiny, tmp_path):
    pytest.importorskip("lm_eval")
    folder = add_tokenizer(copy_with(tiny("llama"), tmp_path / "m", eos_token_id=BOS))
    fp32, bf16 = Reference(folder, torch.float32), Reference(folder, torch.bfloat16)
    documents = [{"question": question, "answers": ANSWERS + fp32.likeliest(question)} for question in QUESTIONS]
    command = [sys.executable, "-m", "lm_eval", "--model", "local-completions", "--log_samples"]
    command += ["--tasks", write_task(tmp_path, documents), "--output_path", tmp_path / "results"]
    with serving(LocalBackend.load(*split_options(str(folder), device="sim", batch=4))) as site:
        command += ["--model_args", f"model=m,base_url={site.url}/v1/completions,tokenizer={folder}"]
        environment = {**os.environ, **OFFLINE, "HF_HOME": str(tmp_path / "cache")}
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]

    [log] = (tmp_path / "results").rglob("samples_*.jsonl")
    samples = sorted(map(json.loads, log.read_text().splitlines()), key=lambda sample: sample["doc_id"])
    found = [(float(score), greedy == "True") for sample in samples for score, greedy in sample["filtered_resps"]]
    pairs = [(document["question"], answer) for document in documents for answer in document["answers"]]
    expected, rounded = ([reference.score(*pair) for pair in pairs] for reference in (fp32, bf16))
    accuracy = judge(*(np.array([[score for score, _ in scores]]) for scores in (found, expected, rounded)))
    assert accuracy.passed, accuracy
    assert [greedy for _, greedy in found] == [greedy for _, greedy in expected]
    assert {greedy for _, greedy in found} == {True, False}
