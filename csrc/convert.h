// Casts, LoRA fusion and FP8 on the CPU, with the instruction set chosen at run time.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace wl {

// dtypes.py holds the same numbers. kRaw bytes are copied as they are.
enum Type : int64_t { kRaw = 0, kF64 = 1, kF32 = 2, kF16 = 3, kBF16 = 4 };

constexpr int64_t type_size(int64_t type) {
  return type == kRaw ? 1 : type == kF64 ? 8 : type == kF32 ? 4 : 2;
}

// out = (W + up @ down) * row_scale * column_scale, with W seen as rows of `columns` elements.
// Stacked experts have one `down` for every `group_rows` rows. A scale may be null.
struct Fusion {
  const float* up;    // [rows, rank]
  const float* down;  // [groups, rank, columns]
  const float* row_scale;
  const float* column_scale;
  int64_t rank;  // 0: this tensor has no delta
  int64_t columns;
  int64_t group_rows;
};

// `count` elements of one tensor, from element `first` on. Pointers may have any alignment, and
// may be equal when the types are.
struct Run {
  const char* source;
  char* target;
  int64_t source_type, target_type;
  int64_t first, count;
  const Fusion* fusion;  // null for a plain cast
};

// Returns whether a finite value became infinite.
bool convert(const Run& run);

// A dense matrix of e4m3 codes, with a scale for each block. Blocks at the edges may be partial.
struct Blocks {
  char* codes;
  float* scales;
  char* values;
  int64_t value_type, rows, columns, block_rows, block_columns;
  bool encodes;        // from the values; if not, to them
  int64_t scale_type;  // a new scale is rounded to this before the codes are chosen
  float empty_scale;   // stands in for a scale of zero
};

// Returns whether a decoded value is too large for f16.
bool recode(const Blocks& blocks);

// The levels that this CPU runs, best first. The best is in use unless a test picks another.
std::vector<std::string> simd_levels();
void use_simd_level(const std::string& name);

bool convert_portable(const Run& run);
bool recode_portable(const Blocks& blocks);
#if defined(__x86_64__)
bool convert_avx2(const Run& run);
bool recode_avx2(const Blocks& blocks);
bool convert_avx512(const Run& run);
bool recode_avx512(const Blocks& blocks);
#elif defined(__aarch64__)
bool convert_neon(const Run& run);
bool recode_neon(const Blocks& blocks);
#endif

}  // namespace wl
