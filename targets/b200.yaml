# NVIDIA B200 SXM. This project has not run this card, and nothing here was measured on one.
# Sources: [datasheet] NVIDIA's published figures for the card and for sm_100, [reported] published by others,
# [derived] counted from machine code, [assumed] a guess with no source.
# With the card at hand, `kogen targets --probe` gives its own figures.
format: 1
name: b200
vendor: nvidia
card_names: [B200]
architecture: sm_100a
streams: [bulk, direct]

compute:
  sms: 148                        # [reported] from the driver, on two dies
  lanes: 32                       # [datasheet]
  clock_mhz: 1965                 # [reported] boost, in nvidia-smi
  timer_mhz: 1000                 # [datasheet] %globaltimer counts nanoseconds
  registers_per_sm: 65536         # [datasheet]
  max_registers_per_thread: 255   # [datasheet]
  register_banks: 4               # [datasheet] one a warp scheduler; a warp's registers lie in one
  shared_bytes_per_block: 232448  # [datasheet] 227 KiB
  max_threads_per_block: 1024     # [datasheet]

l1:
  bytes: 262144                   # [datasheet] 256 KiB
  holds_shared_memory: true       # [datasheet]

l2:
  bytes: 132120576                # [datasheet] 126 MiB
  partitions: 2                   # [assumed] one a die

memory:
  bytes: 192265846784             # [reported] 183,359 MiB in nvidia-smi; sold as 180 GB
  peak_bytes_per_s: 8e12          # [datasheet]
  read_bytes_per_s: 7.3e12        # [reported]
  bytes_in_flight_per_sm: 73728   # [assumed] 1.4 us at the peak rate, as on the H200

link:
  kind: nvlink
  topology: switch
  bytes_per_s: 900e9              # [datasheet] each way
  latency_ns: 3000                # [assumed] the H200's

latency:
  store_to_load_ns: 300           # [assumed] the H200's; between the two dies it may be longer
  exchange_ns: 730                # [assumed] the H200's
  counter_barrier_ns: 1370        # [assumed] the H200's

derived_costs:                    # by `python -m tools.costs`, from the machine code of sources 5ec985bb90e6
  stage_cycles: 481               # [derived] taking a stage of 16-bit weights, and multiplying it
  hold_cycles: 432                # [derived] only taking it
  product_cycles: 128             # [derived] only multiplying it
  fp8_cycles: 56                  # [derived] what FP8 adds, for each stage of its columns
  mxfp4_cycles: 79                # [derived] the same, of MXFP4
