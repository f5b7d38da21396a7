#include "convert.h"

#include <atomic>
#include <stdexcept>

namespace wl {
namespace {

struct Level {
  const char* name;
  bool (*convert)(const Run&);
  bool (*recode)(const Blocks&);
};

std::vector<Level> detect_levels() {
  std::vector<Level> levels;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f"))
    levels.push_back({"avx512", convert_avx512, recode_avx512});
  // Every CPU with AVX2 and FMA also has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    levels.push_back({"avx2", convert_avx2, recode_avx2});
#elif defined(__aarch64__)
  levels.push_back({"neon", convert_neon, recode_neon});
#endif
  levels.push_back({"portable", convert_portable, recode_portable});
  return levels;
}

const std::vector<Level> kLevels = detect_levels();
std::atomic<const Level*> current{&kLevels.front()};

}  // namespace

bool convert(const Run& run) { return current.load(std::memory_order_relaxed)->convert(run); }

bool recode(const Blocks& blocks) {
  return current.load(std::memory_order_relaxed)->recode(blocks);
}

std::vector<std::string> simd_levels() {
  std::vector<std::string> names;
  for (const Level& level : kLevels) names.push_back(level.name);
  return names;
}

void use_simd_level(const std::string& name) {
  for (const Level& level : kLevels) {
    if (name == level.name) return current.store(&level);
  }
  throw std::invalid_argument("this CPU cannot run " + name);
}

}  // namespace wl
