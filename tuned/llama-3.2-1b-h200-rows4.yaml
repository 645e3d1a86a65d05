# Written by `kogen tune`. --set overrides a knob, and --no-tuned ignores the file.
format: 1
model: llama-3.2-1b
target: h200
tuned_for:
  shapes: 16 layers, 32/8 heads of 64, 32 of 512x2048, 32 of 2048x2048, 16 of 2048x8192, 32 of 8192x2048, 1 of 128256x2048
  weight_type: bf16
  sms: 132
  position: 1024
  rows: 4
knobs:
  taken_together: 2
measured:
  card: NVIDIA H200
  command: kogen tune llama-3.2-1b --target h200 --batch 4 --position 1024 --budget 32
  us_per_token: 733.8
  default_us_per_token: 744.4
  candidates_timed: 17
# kogen-sha256:9f472a436304a9f4aa1758246e102cefeaa459fe480307eb45bd723efdc7a32d
