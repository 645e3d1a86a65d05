# NVIDIA A100 SXM, 80 GB. This project has not run this card, and nothing here was measured on one.
# Sources: [guide] NVIDIA's Ampere tuning guide, [datasheet] NVIDIA's, [reported] published by others,
# [derived] counted from machine code, [assumed] a guess with no source.
# With the card at hand, `kogen targets --probe` gives its own figures, those of the 40 GB and PCIe cards included.
format: 1
name: a100
vendor: nvidia
card_names: [A100]
architecture: sm_80
streams: [direct]

compute:
  sms: 108                        # [datasheet]
  gpcs: 7                         # [datasheet] of uneven size
  lanes: 32                       # [datasheet]
  clock_mhz: 1410                 # [datasheet] boost
  timer_mhz: 1000                 # [datasheet] %globaltimer counts nanoseconds
  registers_per_sm: 65536         # [guide]
  max_registers_per_thread: 255   # [guide]
  register_banks: 4               # [datasheet] one a warp scheduler; a warp's registers lie in one
  shared_bytes_per_block: 166912  # [guide] 163 KiB
  max_threads_per_block: 1024     # [datasheet]

l1:
  bytes: 196608                   # [guide] 192 KiB
  holds_shared_memory: true       # [guide]

l2:
  bytes: 41943040                 # [guide] 40 MiB
  partitions: 2                   # [datasheet]

memory:
  bytes: 85899345920              # [reported] 81,920 MiB in nvidia-smi; sold as 80 GB
  peak_bytes_per_s: 2.039e12      # [datasheet]
  read_bytes_per_s: 1.88e12       # [assumed] 92% of the peak, as on the H100
  bytes_in_flight_per_sm: 32768   # [assumed] 1.7 us at the peak rate, between the H200's 1.4 and the H100's 1.9

link:
  kind: nvlink
  topology: switch
  bytes_per_s: 300e9              # [guide] each way
  latency_ns: 3000                # [assumed] the H100's

latency:
  store_to_load_ns: 420           # [assumed] the H100's, in cycles
  exchange_ns: 1080               # [assumed] the H100's, in cycles
  counter_barrier_ns: 1990        # [assumed] the H100's, in cycles

derived_costs:                    # by `python -m tools.costs`, from the machine code of sources bb31da68405e
  stage_cycles: 536               # [derived] taking a stage of 16-bit weights, and multiplying it
  hold_cycles: 455                # [derived] only taking it
  product_cycles: 128             # [derived] only multiplying it
  fp8_cycles: 19                  # [derived] what FP8 adds, for each stage of its columns
  mxfp4_cycles: 69                # [derived] the same, of MXFP4
