// wgmma. A warp works out its 16 rows when it issues the instruction, but its sums are NaN until it has waited for
// them, and until then no copy may go where it has read.

namespace {

// Where the 16 bytes lie that have `row` and `depth` of an operand.
unsigned operand_address(uint64_t descriptor, bool transposed, unsigned row, unsigned depth) {
  const auto field = [&](int bit) { return unsigned(descriptor >> bit & 0x3fff) * 16; };
  const unsigned leading = field(16), stride = field(32), mode = descriptor >> 62, span = mode ? 256 >> mode : 16;
  unsigned at = field(0);
  if (!transposed) at += row / 8 * stride + row % 8 * span + depth / 8 * (mode ? 16 : leading);
  else if (mode) at += depth / 8 * stride + depth % 8 * span + 2 * row / span * leading + row / 8 * 16 % span;
  else at += depth / 8 * leading + depth % 8 * span + row / 8 * stride;
  return at ^ (at >> 3 & (span - 16));
}

// Fills to[depth][row] with `rows` rows from `first` on.
void read_operand(float (*to)[kMostWgmmaColumns], uint64_t descriptor, bool transposed, int first, int rows, bool fp16) {
  Block& block = *current().home;
  const char* shared = block.shared.data()->bytes;
  for (int piece = 0; piece < 2 * rows; ++piece) {
    const int row = transposed ? piece / 16 * 8 : piece / 2, depth = transposed ? piece % 16 : piece % 2 * 8;
    const unsigned at = operand_address(descriptor, transposed, first + row, depth);
    if (at + 16 > machine->shared_bytes) fail("an operand of wgmma leaves shared memory");
    if (block.async_view.empty() || std::memcmp(shared + at, &block.async_view[at], 16))
      fail("wgmma reads a store to shared memory with no proxy fence after it");
    current().warp->wgmma_reads.push_back({at, current().wgmma_groups});
    for (int i = 0; i < 8; ++i)
      (transposed ? to[depth][row + i] : to[depth + i][row]) = widen16(((const uint16_t*)(shared + at))[i], fp16);
  }
}

void multiply_warp_rows(Warp& warp, const sim::Wgmma& form, bool a_in_registers) {
  static thread_local float a[16][kMostWgmmaColumns], b[16][kMostWgmmaColumns];
  if (!a_in_registers) read_operand(a, form.a, false, sim::self->thread / kLanes % 4 * 16, 16, form.fp16);
  else
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 8; ++i)
        a[lane % 4 * 2 + i % 2 + i / 4 * 8][lane / 4 + i / 2 % 2 * 8] = widen16(((const uint16_t*)warp.x[lane])[i], form.fp16);
  read_operand(b, form.b, form.transposed, 0, form.columns, form.fp16);
  warp.wgmma_products.assign(16 * form.columns, 0.0f);
  for (int row = 0; row < 16; ++row)
    for (int depth = 0; depth < 16; ++depth)
      for (int n = 0; n < form.columns; ++n) warp.wgmma_products[row * form.columns + n] += a[depth][row] * b[depth][n];
}

}  // namespace

void sim::fence_async_shared() { current().home->async_view.assign(self->shared, self->shared + machine->shared_bytes); }
void sim::wgmma_fence() { current().wgmma_fenced = true; }
void sim::wgmma_commit() { ++current().wgmma_groups, current().wgmma_fenced = false; }

void sim::wgmma(float* sums, const unsigned* a, Wgmma form) {
  Fiber& fiber = current();
  const int lane = self->thread % kLanes, count = form.columns / 2;
  if (!fiber.wgmma_fenced) fail("a group of wgmma has no fence before it");
  if (a) std::memcpy(fiber.warp->x[lane], a, sizeof fiber.warp->x[lane]);
  meet(Collective::product, [&] { multiply_warp_rows(*fiber.warp, form, a); });
  auto own = std::find_if(fiber.sums.begin(), fiber.sums.end(), [&](const AwaitedSums& each) { return each.registers == sums; });
  if (own == fiber.sums.end()) own = fiber.sums.insert(own, {sums, {sums, sums + count}});
  if (int(own->values.size()) != count) fail("two wgmma of different shapes share sums with no wait between them");
  own->group = fiber.wgmma_groups;
  const float* products = &fiber.warp->wgmma_products[lane / 4 * form.columns + lane % 4 * 2];
  for (int i = 0; i < count; ++i)
    own->values[i] = (form.accumulate ? own->values[i] : 0.0f) + products[i / 2 % 2 * 8 * form.columns + i / 4 * 8 + i % 2];
  std::memset(sums, kPoison, count * sizeof(float));
}

// The other warps get a turn first, so that a producer acts on a stage that was released too early.
void sim::wgmma_wait(int later_groups) {
  Fiber& fiber = current();
  fiber.home->signalled = machine->progressed = true;
  yield();
  const auto done = [&](const auto& each) { return each.group < fiber.wgmma_groups - later_groups; };
  meet(Collective::sync, [&] {
    auto& reads = fiber.warp->wgmma_reads;
    reads.erase(std::remove_if(reads.begin(), reads.end(), done), reads.end());
  });
  for (const AwaitedSums& sums : fiber.sums) {
    if (!done(sums)) continue;
    for (size_t i = 0; i < sums.values.size(); ++i) {
      if (__builtin_bit_cast(uint32_t, sums.registers[i]) != ~0u) fail("the sums of a wgmma were changed before its wait");
      sums.registers[i] = sums.values[i];
    }
  }
  fiber.sums.erase(std::remove_if(fiber.sums.begin(), fiber.sums.end(), done), fiber.sums.end());
}
