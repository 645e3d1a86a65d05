// The chip's dies: where blocks are dispatched, and which IOD holds an address.

struct Chip {
  uint32_t seed, xcds, l2s, iods, rotation, phase, uneven;
  uint64_t page_bytes, near_polls, far_polls;
  uint64_t iod_masks[64];
};

// Memory that the kernels of all GPUs share while they run.
struct Inbox { uintptr_t begin, end; };

class Dies {
 public:
  explicit Dies(Chip& chip) : chip_(chip), random_(chip.seed + 1) {}

  // Round robin; or, if uneven, the least of two draws, which crowds the first XCDs and may leave the last empty.
  int dispatch(int block) {
    const uint32_t xcd = chip_.uneven ? std::min(random_() % chip_.xcds, random_() % chip_.xcds) : block;
    return (xcd + chip_.rotation) % chip_.xcds;
  }
  int l2_of(int xcd) const { return xcd * chip_.l2s / chip_.xcds; }
  bool is_near(int xcd, uintptr_t address) { return chip_.iods == 1 || iod_of(address) == xcd * chip_.iods / chip_.xcds; }

 private:
  // The physical bits above a page are modelled as a phase, which differs from each page that is touched to the next.
  uint32_t iod_of(uintptr_t address) {
    uint32_t iod = phases_.try_emplace(address / chip_.page_bytes, chip_.phase + phases_.size()).first->second;
    for (int bit = 0; 1u << bit < chip_.iods; ++bit)
      iod ^= __builtin_parityll(address % chip_.page_bytes & chip_.iod_masks[bit]) << bit;
    return iod % chip_.iods;
  }

  Chip& chip_;
  std::mt19937 random_;
  std::unordered_map<uintptr_t, uint32_t> phases_;
};
