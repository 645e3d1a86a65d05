# The builds whose source, schedule and resource report are committed in generated/. See docs/guides/reviewing.md.
format: 1
builds:
  - model: laneformer-2b
    target: mi300x
    tp: 8
  - model: laneformer-2b
    target: h200
    tp: 8
  - model: llama-3.2-1b
    target: mi300x
  - model: qwen3-0.6b
    target: mi300x
  - model: llama-3.2-1b
    target: h200
  - model: llama-3.2-1b
    target: h200
    prefill: true
  - model: gpt-oss-20b
    target: h200
