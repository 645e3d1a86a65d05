// A block's L1 writes through, and an L2 writes back. Neither hears of a store made elsewhere, and neither lets go of
// a line before a fence or the launch's end. So whatever may be stale on the card is stale here.

class Cache {
 public:
  static constexpr unsigned kLineBytes = 128;

  // Reads through this cache, which `fill` supplies with a line that it lacks.
  template <class F> char* at(uintptr_t address, F fill) {
    const auto [entry, fresh] = lines_.try_emplace(address / kLineBytes);
    if (fresh) fill(entry->second.bytes, address / kLineBytes * kLineBytes);
    return entry->second.bytes + address % kLineBytes;
  }
  // Changes a line that is here. A write that also went on to memory leaves its bytes clean.
  void update(uintptr_t address, const void* from, unsigned bytes, bool dirty) {
    const auto entry = lines_.find(address / kLineBytes);
    if (entry == lines_.end()) return;
    std::memcpy(entry->second.bytes + address % kLineBytes, from, bytes);
    for (unsigned i = 0; i < bytes; ++i) entry->second.dirty[address % kLineBytes + i] = dirty;
  }
  // Lays the bytes that memory has yet to see over what was read from it.
  void overlay(char* to, uintptr_t address, unsigned bytes) const {
    const auto entry = lines_.find(address / kLineBytes);
    for (unsigned i = 0; entry != lines_.end() && i < bytes; ++i)
      if (entry->second.dirty[address % kLineBytes + i]) to[i] = entry->second.bytes[address % kLineBytes + i];
  }
  void write_back() {
    for (auto& [number, line] : lines_)
      if (line.dirty.any()) overlay((char*)(number * kLineBytes), number * kLineBytes, kLineBytes), line.dirty.reset();
  }
  // Forgets all but the bytes that memory has yet to see.
  void invalidate() {
    for (auto entry = lines_.begin(); entry != lines_.end();) {
      auto& [number, line] = *entry;
      for (unsigned i = 0; line.dirty.any() && i < kLineBytes; ++i)
        if (!line.dirty[i]) line.bytes[i] = ((char*)(number * kLineBytes))[i];
      entry = line.dirty.any() ? std::next(entry) : lines_.erase(entry);
    }
  }

 private:
  struct Line {
    char bytes[kLineBytes];
    std::bitset<kLineBytes> dirty;
  };
  std::unordered_map<uintptr_t, Line> lines_;
};

// One block's way to memory. An access lies within one line.
struct MemoryPath {
  Cache l1;
  Cache* l2;

  char* in_l2(uintptr_t address) {
    return l2->at(address, [](char* line, uintptr_t start) { std::memcpy(line, (void*)start, Cache::kLineBytes); });
  }
  void load(char* to, uintptr_t from, unsigned bytes, sim::Scope scope) {
    if (scope != sim::Scope::block) return std::memcpy(to, (void*)from, bytes), l2->overlay(to, from, bytes);
    const auto fill = [this](char* line, uintptr_t start) { std::memcpy(line, in_l2(start), Cache::kLineBytes); };
    std::memcpy(to, l1.at(from, fill), bytes);
  }
  void store(uintptr_t to, const void* from, unsigned bytes, sim::Scope scope) {
    if (scope != sim::Scope::block) std::memcpy((void*)to, from, bytes);
    else in_l2(to);
    l1.update(to, from, bytes, false);
    l2->update(to, from, bytes, scope == sim::Scope::block);
  }
};
