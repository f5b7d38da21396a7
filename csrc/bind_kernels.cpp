// The CPU's kernels, on memory that the caller holds.
#include <cfenv>

#include "bind.h"
#include "convert.h"

namespace wl {
namespace {

// The caller may flush subnormals to zero.
struct DefaultRounding {
  std::fenv_t environment;
  DefaultRounding() {
    std::fegetenv(&environment);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultRounding() { std::fesetenv(&environment); }
};

template <class T>
T* at(uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

using Pair = std::pair<int64_t, int64_t>;
using Factors = std::tuple<uintptr_t, uintptr_t, uintptr_t, uintptr_t, int64_t, int64_t, int64_t>;

bool decode_fp8(uintptr_t codes, uintptr_t scales, uintptr_t values, int64_t type, Pair shape,
                Pair block) {
  return recode({at<char>(codes), at<float>(scales), at<char>(values), type, shape.first,
                 shape.second, block.first, block.second, false, kF32, 0});
}

void encode_fp8(uintptr_t codes, uintptr_t scales, uintptr_t values, int64_t type, Pair shape,
                Pair block, int64_t scale_type, float empty_scale) {
  recode({at<char>(codes), at<float>(scales), at<char>(values), type, shape.first, shape.second,
          block.first, block.second, true, scale_type, empty_scale});
}

bool fuse(uintptr_t source, int64_t source_type, uintptr_t target, int64_t target_type,
          int64_t count, Factors factors) {
  auto [up, down, row_scale, column_scale, rank, columns, group_rows] = factors;
  Fusion fusion{at<float>(up), at<float>(down), at<float>(row_scale), at<float>(column_scale), rank,
                columns,       group_rows};
  return convert({at<char>(source), at<char>(target), source_type, target_type, 0, count, &fusion});
}

}  // namespace

void bind_kernels(py::module_& module) {
  using guard = py::call_guard<py::gil_scoped_release, DefaultRounding>;
  module.def("decode_fp8", decode_fp8, guard());
  module.def("encode_fp8", encode_fp8, guard());
  module.def("fuse", fuse, guard());
}

}  // namespace wl
