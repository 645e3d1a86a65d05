# Written by `kogen tune`. --set overrides a knob, and --no-tuned ignores the file.
format: 1
model: qwen3-0.6b
target: h100
tuned_for:
  shapes: 28 layers, 16/8 heads of 128, 56 of 1024x1024, 28 of 1024x2048, 28 of 1024x3072, 28 of 2048x1024, 56 of 3072x1024, 1 of 151936x1024
  weight_type: bf16
  sms: 132
  position: 128
knobs:
  copies_in_flight: 2
measured:
  card: NVIDIA H100 80GB HBM3
  command: kogen tune qwen3-0.6b --target h100 --position 128 --budget 30
  us_per_token: 410.8
  default_us_per_token: 434.1
  candidates_timed: 27
