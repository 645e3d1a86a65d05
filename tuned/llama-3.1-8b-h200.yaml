# Written by `kogen tune`. --set overrides a knob, and --no-tuned ignores the file.
format: 1
model: llama-3.1-8b
target: h200
tuned_for:
  shapes: 32 layers, 32/8 heads of 128, 64 of 1024x4096, 64 of 4096x4096, 32 of 4096x14336, 64 of 14336x4096, 2 of 128256x4096
  weight_type: bf16
  sms: 132
  position: 128
knobs:
  copies_in_flight: 4
measured:
  card: NVIDIA H200
  command: kogen tune llama-3.1-8b --target h200 --position 128 --budget 36
  us_per_token: 3268.2
  default_us_per_token: 3296.2
  candidates_timed: 22
