# Written by `kogen tune`. --set overrides a knob, and --no-tuned ignores the file.
format: 1
model: llama-3.2-1b
target: h100
tuned_for:
  shapes: 16 layers, 32/8 heads of 64, 32 of 512x2048, 32 of 2048x2048, 16 of 2048x8192, 32 of 8192x2048, 1 of 128256x2048
  weight_type: bf16
  sms: 132
  position: 128
knobs: {}
measured:
  card: NVIDIA H100 80GB HBM3
  command: kogen tune llama-3.2-1b --target h100 --position 128 --budget 27
  us_per_token: 773.3
  default_us_per_token: 773.3
  candidates_timed: 17
