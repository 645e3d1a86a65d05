# Written by `kogen tune`. --set overrides a knob, and --no-tuned ignores the file.
format: 1
model: llama-3.1-8b
target: h100
tuned_for:
  shapes: 32 layers, 32/8 heads of 128, 64 of 1024x4096, 64 of 4096x4096, 32 of 4096x14336, 64 of 14336x4096, 2 of 128256x4096
  weight_type: bf16
  sms: 132
  position: 128
knobs: {}
measured:
  card: NVIDIA H100 80GB HBM3
  command: kogen tune llama-3.1-8b --target h100 --position 128 --budget 33
  us_per_token: 4675.9
  default_us_per_token: 4675.9
  candidates_timed: 5
