# Written by `kogen tune`. --set overrides a knob, and --no-tuned ignores the file.
format: 1
model: qwen3-30b-a3b
target: h200
tuned_for:
  shapes: 48 layers, 32/4 heads of 128, 8 experts a token, 96 of 128x768x2048, 48 of 128x2048, 48 of 128x2048x768, 96 of 512x2048, 48 of 2048x4096, 48 of 4096x2048, 2 of 151936x2048
  weight_type: bf16
  sms: 132
  position: 1024
  tp: 8
knobs:
  copies_in_flight: 4
measured:
  card: NVIDIA H200
  command: kogen tune qwen3-30b-a3b --target h200 --tp 8 --emulate-link 3 --position 1024 --budget 32
  us_per_token: 1028.6
  default_us_per_token: 1038.3
  candidates_timed: 10
# kogen-sha256:ce69dc0302658d3d2385fe96f0b60ea55d9cca1b00d35a930342894d0256e3ea
