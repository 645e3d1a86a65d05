# AMD Instinct MI300X, as one device. Nothing here was measured by this project.
# Sources: [rocm] the ROCm documentation, [datasheet] AMD's, [linux] drivers/ras/amd/atl/dehash.c,
# [reported] published by others, [derived] worked out from other figures or from machine code,
# [assumed] without a source.
format: 1
name: mi300x
vendor: amd
card_names: [MI300X]
architecture: gfx942
streams: [direct]

compute:
  sms: 304                        # [rocm] compute units, 38 in each XCD
  lanes: 64                       # [rocm]
  clock_mhz: 2100                 # [datasheet] peak
  timer_mhz: 100                  # [rocm] s_memrealtime
  registers_per_sm: 131072        # [rocm] 512 a lane in each SIMD
  max_registers_per_thread: 512   # [rocm] vector and accumulation registers together
  register_banks: 4               # [rocm] SIMDs
  shared_bytes_per_block: 65536   # [rocm] LDS
  max_threads_per_block: 1024     # [rocm]

chiplets:
  xcds: 8                         # [rocm]
  iods: 4                         # [rocm] each carries 2 XCDs and 2 HBM stacks
  iod_cache_bytes: 67108864       # [rocm] 64 MiB of Infinity Cache in each
  page_bytes: 2097152             # [reported] below this, virtual and physical address bits agree
  iod_address_bits:               # [linux] each list's XOR is one bit of the IOD that holds a physical address
    - [12, 20, 27, 34, 41]
    - [13, 21, 28, 35, 42]

l1:
  bytes: 32768                    # [rocm]
  holds_shared_memory: false      # [rocm]

l2:
  bytes: 4194304                  # [rocm] 4 MiB
  shared_by: xcd                  # [rocm] and not coherent between XCDs

memory:
  bytes: 206141652992             # [reported] 196,592 MiB in rocm-smi; sold as 192 GB
  peak_bytes_per_s: 5.3e12        # [datasheet]
  read_bytes_per_s: 4.3e12        # [reported] up to 4.9e12 with non-temporal loads
  bytes_in_flight_per_sm: 40960   # [derived] about twice what 1 us at the peak rate gives each compute unit

link:
  kind: xgmi
  topology: mesh
  peers: 7                        # [rocm] a full mesh of 8
  bytes_per_s: 64e9               # [rocm] a link, each way
  latency_ns: 3000                # [assumed] a store to a peer's load; Kog reports a whole all-reduce in less

latency:
  store_to_load_ns: 600           # [reported] by Kog: tagged data, with a copy in each IOD
  exchange_ns: 850                # [reported] by Kog: tagged data, one copy
  counter_barrier_ns: 10000       # [reported] a fenced counter: 8 to 12 us

derived_costs:                    # by `python -m tools.costs`, from the machine code of sources 8f9071ea1864
  stage_cycles: 660               # [derived] taking a stage of 16-bit weights, and multiplying it
  hold_cycles: 492                # [derived] only taking it
  product_cycles: 128             # [derived] only multiplying it
  fp8_cycles: 260                 # [derived] what FP8 adds, for each stage of its columns
  mxfp4_cycles: 378               # [derived] the same, of MXFP4
