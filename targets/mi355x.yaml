# AMD Instinct MI355X, as one device. This project has not run this card, and nothing here was measured on one.
# Sources: [rocm] the ROCm documentation, [datasheet] AMD's, [reported] published by others,
# [derived] worked out from other figures or from machine code, [assumed] a guess with no source.
# With the card at hand, `kogen targets --probe` gives its own figures.
format: 1
name: mi355x
vendor: amd
card_names: [MI355X]
architecture: gfx950
streams: [direct]

compute:
  sms: 256                        # [rocm] compute units, 32 in each XCD
  lanes: 64                       # [rocm]
  clock_mhz: 2400                 # [datasheet] peak
  timer_mhz: 100                  # [assumed] s_memrealtime, as on the MI300X
  registers_per_sm: 131072        # [rocm] 512 a lane in each SIMD
  max_registers_per_thread: 512   # [rocm] vector and accumulation registers together
  register_banks: 4               # [rocm] SIMDs
  shared_bytes_per_block: 163840  # [rocm] 160 KiB of LDS
  max_threads_per_block: 1024     # [rocm]

chiplets:
  xcds: 8                         # [rocm]
  iods: 1                         # [assumed] it has 2, but which holds an address is unknown, so they count as one
  iod_cache_bytes: 268435456      # [rocm] 256 MiB of Infinity Cache in all
  page_bytes: 2097152             # [assumed] the MI300X's
  iod_address_bits: []            # [derived] one IOD needs none

l1:
  bytes: 32768                    # [rocm]
  holds_shared_memory: false      # [rocm]

l2:
  bytes: 4194304                  # [rocm] 4 MiB
  shared_by: xcd                  # [rocm] and not coherent between XCDs

memory:
  bytes: 309220868096             # [reported] 294,896 MiB in rocm-smi; sold as 288 GB
  peak_bytes_per_s: 8e12          # [datasheet]
  read_bytes_per_s: 6.5e12        # [assumed] 81% of the peak, as on the MI300X
  bytes_in_flight_per_sm: 65536   # [derived] about twice what 1 us at the peak rate gives each compute unit

link:
  kind: xgmi
  topology: mesh
  peers: 7                        # [datasheet] a full mesh of 8
  bytes_per_s: 76.8e9             # [datasheet] a link, each way
  latency_ns: 3000                # [assumed] the MI300X's

latency:
  store_to_load_ns: 600           # [assumed] the MI300X's
  exchange_ns: 850                # [assumed] the MI300X's
  counter_barrier_ns: 10000       # [assumed] the MI300X's

derived_costs:                    # by `python -m tools.costs`, from the machine code of sources 07d6ee636684
  stage_cycles: 572               # [derived] taking a stage of 16-bit weights, and multiplying it
  hold_cycles: 484                # [derived] only taking it
  product_cycles: 64              # [derived] only multiplying it
  fp8_cycles: 83                  # [derived] what FP8 adds, for each stage of its columns
  mxfp4_cycles: 168               # [derived] the same, of MXFP4
