# NVIDIA H200 SXM. Sources: [driver] read from the card, [datasheet] NVIDIA's, [measured] on the card, idle,
# [fitted] to `kogen profile` and `kogen bench` of the bundled shapes on the card, [assumed] without a source.
format: 1
name: h200
vendor: nvidia
card_names: [H200]
architecture: sm_90a
streams: [bulk, direct]

compute:
  sms: 132                        # [driver]
  gpcs: 8                         # [datasheet] of uneven size
  lanes: 32                       # [driver]
  clock_mhz: 1980                 # [driver] boost
  timer_mhz: 1000                 # [datasheet] %globaltimer counts nanoseconds
  registers_per_sm: 65536         # [driver]
  max_registers_per_thread: 255   # [datasheet]
  register_banks: 4               # [datasheet] one a warp scheduler; a warp's registers lie in one
  shared_bytes_per_block: 232448  # [driver]
  max_threads_per_block: 1024     # [driver]

l1:
  bytes: 262144                   # [datasheet]
  holds_shared_memory: true       # [datasheet]

l2:
  bytes: 62914560                 # [driver] 60 MiB
  partitions: 2                   # [datasheet]

memory:
  bytes: 150754820096             # [driver] 143,771 MiB in nvidia-smi; sold as 141 GB
  peak_bytes_per_s: 4.8e12        # [datasheet]
  read_bytes_per_s: 4.6e12        # [measured] plain 16-byte loads; 4.42 to 4.63 by card
  bytes_in_flight_per_sm: 49152   # [measured] fills HBM without queueing exchanges behind weights

link:
  kind: nvlink
  topology: switch
  bytes_per_s: 450e9              # [datasheet] each way
  latency_ns: 3000                # [assumed] a store to a peer's load; Kog reports a whole all-reduce in less

latency:
  store_to_load_ns: 300           # [measured] one word between two SMs
  exchange_ns: 730                # [measured] 2,048 tagged values among 128 blocks
  counter_barrier_ns: 1370        # [measured] the same values behind a counter
  crowded_exchange_ns: 3000       # [fitted] what an exchange loses behind the first weights of a layer's experts
  relaunch_ns: 700000             # [assumed] the host's time from one launch's last token to the next's start

costs:
  loaded_read_ns: 1150            # [fitted] a weight's load, while memory is busy
  exchange_cycles: 680            # [fitted] beyond exchange_ns, while memory is busy
  poll_cycles: 260                # [fitted] each 16 bytes that a thread polls
  task_cycles: 440                # [fitted] making an operand, and finishing a group of tiles
  stage_cycles: 420               # [fitted] taking a stage that has landed, and multiplying it
  hold_cycles: 450                # [fitted] only taking it
  product_cycles: 70              # [fitted] only multiplying it
  fp8_cycles: 160                 # [fitted] widening a stage's columns of FP8
  mxfp4_cycles: 220               # [fitted] the same, of MXFP4
  choice_cycles: 300              # [fitted] choosing one of a token's experts
  feeder_cycles: 2400             # [fitted] a direct producer warp's work between two stages
  attention_cycles: 1550          # [fitted] making the heads, and the softmax of a turn
  fragment_cycles: 140            # [fitted] one fragment of the KV cache
  sampling_cycles: 18000          # [fitted] waiting for the slowest block's logits, and choosing
  cached_tasks: 10                # [fitted] the tasks whose code fits the instruction cache of 128 KB
  fetch_cycles: 650               # [fitted] fetching a task's code from L2, if the layers have more
  loaded_fetch_cycles: 3300       # [fitted] the same, while memory is fully busy
