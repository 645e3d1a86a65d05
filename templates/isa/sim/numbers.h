// 16-bit floats and the matrix instructions.

float sim::widen_fp16(unsigned short bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float size = exponent == 31 ? (fraction ? NAN : INFINITY)
                                    : (exponent ? fraction + 1024 : 2 * fraction) * 0x1p-25f * (1u << exponent);
  return bits >> 15 ? -size : size;
}

unsigned short sim::round_to_fp16(float x) {
  const unsigned sign = std::signbit(x) << 15;
  if (std::isnan(x)) return 0x7fff;
  if (std::fabs(x) >= 65520.0f) return sign | 0x7c00;
  const int exponent = std::max(x == 0 ? -14 : std::ilogb(x), -14);
  // A fraction that rounds up to 2048 carries into the exponent, as it should.
  return sign | (((exponent + 14) << 10) + int(std::nearbyint(std::ldexp(std::fabs(x), 10 - exponent))));
}

inline float widen16(uint16_t bits, bool fp16) { return fp16 ? sim::widen_fp16(bits) : __builtin_bit_cast(float, uint32_t(bits) << 16); }

// `x` and `w` are 8 rows of 32 floats of 16 bits. products[g][n] is row g of `x` times row n of `w`.
inline void multiply_fragments(const uint16_t* x, const uint16_t* w, bool fp16, float (&products)[8][8]) {
  const auto widen_row = [fp16](const uint16_t* from, float* to) {
    if (fp16) for (int k = 0; k < 32; ++k) to[k] = sim::widen_fp16(from[k]);
    else for (int k = 0; k < 32; ++k) to[k] = __builtin_bit_cast(float, uint32_t(from[k]) << 16);
  };
  float weights[8][32], row[32];
  for (int n = 0; n < 8; ++n) widen_row(w + 32 * n, weights[n]);
  for (int g = 0; g < 8; ++g) {
    if (g > 0 && !std::memcmp(x + 32 * g, x + 32 * (g - 1), 64)) {  // Idle rows repeat the last one.
      std::memcpy(products[g], products[g - 1], sizeof products[g]);
      continue;
    }
    widen_row(x + 32 * g, row);
    for (int n = 0; n < 8; ++n) {
      float sums[4] = {};
      for (int k = 0; k < 32; k += 4)
        for (int i = 0; i < 4; ++i) sums[i] += row[k + i] * weights[n][k + i];
      products[g][n] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
  }
}

// mma.m16n8k16, from each lane's four words. Lane 4g + t has A[g + 8 (i / 2 % 2)][2t + i % 2 + 8 (i / 4)] as its item i,
// and B[2t + i % 2 + 8 (i / 2)][g] likewise. products[m][n] is D[m][n].
inline void multiply_16x8x16(const uint16_t* a, const uint16_t* b, bool fp16, float (&products)[16][16]) {
  const auto widen = [fp16](uint16_t bits) { return widen16(bits, fp16); };
  float left[16][16], right[16][8];
  for (int lane = 0; lane < 32; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int i = 0; i < 8; ++i) left[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] = widen(a[8 * lane + i]);
    for (int i = 0; i < 4; ++i) right[2 * t + i % 2 + i / 2 * 8][g] = widen(b[8 * lane + i]);
  }
  for (int m = 0; m < 16; ++m) {
    float sums[8] = {};
    for (int k = 0; k < 16; ++k)
      for (int n = 0; n < 8; ++n) sums[n] += left[m][k] * right[k][n];
    std::memcpy(products[m], sums, sizeof sums);
  }
}

// V_MFMA_F32_16X16X16: lane 16 (k / 4) + i has A[i][k] as its item k % 4, and lane 16 (k / 4) + j has B[k][j] likewise.
// products[j][i] is D[i][j], which goes to register i % 4 of lane 16 (i / 4) + j.
inline void multiply_16x16x16(const uint16_t* a, const uint16_t* b, bool fp16, float (&products)[16][16]) {
  const auto widen = [fp16](uint16_t bits) { return widen16(bits, fp16); };
  float columns[16][16];
  for (int k = 0; k < 16; ++k)
    for (int i = 0; i < 16; ++i) columns[k][i] = widen(a[4 * (16 * (k / 4) + i) + k % 4]);
  for (int j = 0; j < 16; ++j) {
    float sums[16] = {};
    for (int k = 0; k < 16; ++k) {
      const float factor = widen(b[4 * (16 * (k / 4) + j) + k % 4]);
      for (int i = 0; i < 16; ++i) sums[i] += columns[k][i] * factor;
    }
    std::memcpy(products[j], sums, sizeof sums);
  }
}
