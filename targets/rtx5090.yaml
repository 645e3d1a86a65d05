# NVIDIA GeForce RTX 5090. This project has not run this card, and nothing here was measured on one.
# Sources: [datasheet] NVIDIA's published figures for the card and for sm_120, [reported] published by others,
# [derived] counted from machine code, [assumed] a guess with no source.
# With the card at hand, `kogen targets --probe` gives its own figures.
format: 1
name: rtx5090
vendor: nvidia
card_names: [RTX 5090]
architecture: sm_120a
streams: [bulk, direct]

compute:
  sms: 170                        # [datasheet]
  gpcs: 11                        # [datasheet] of uneven size
  lanes: 32                       # [datasheet]
  clock_mhz: 2407                 # [datasheet] boost
  timer_mhz: 1000                 # [datasheet] %globaltimer counts nanoseconds
  registers_per_sm: 65536         # [datasheet]
  max_registers_per_thread: 255   # [datasheet]
  register_banks: 4               # [datasheet] one a warp scheduler; a warp's registers lie in one
  shared_bytes_per_block: 101376  # [datasheet] 99 KiB
  max_threads_per_block: 1024     # [datasheet]

l1:
  bytes: 131072                   # [datasheet] 128 KiB
  holds_shared_memory: true       # [datasheet]

l2:
  bytes: 100663296                # [datasheet] 96 MiB
  partitions: 1                   # [assumed]

memory:
  bytes: 34190917632              # [reported] 32,607 MiB in nvidia-smi; sold as 32 GB
  peak_bytes_per_s: 1.792e12      # [datasheet] 512 bits at 28 Gbit/s
  read_bytes_per_s: 1.65e12       # [assumed] 92% of the peak, as on the H100
  bytes_in_flight_per_sm: 24576   # [assumed] 2.3 us at the peak rate, near the H100's 1.9

link:
  kind: pcie
  topology: switch
  bytes_per_s: 63e9               # [datasheet] PCIe 5.0 x16, each way
  latency_ns: 3000                # [assumed] the H100's

latency:
  store_to_load_ns: 250           # [assumed] the H100's, in cycles
  exchange_ns: 630                # [assumed] the H100's, in cycles
  counter_barrier_ns: 1170        # [assumed] the H100's, in cycles

derived_costs:                    # by `python -m tools.costs`, from the machine code of sources 1617d7c61122
  stage_cycles: 797               # [derived] taking a stage of 16-bit weights, and multiplying it
  hold_cycles: 428                # [derived] only taking it
  product_cycles: 512             # [derived] only multiplying it
  fp8_cycles: 1                   # [derived] what FP8 adds, for each stage of its columns
  mxfp4_cycles: 120               # [derived] the same, of MXFP4
