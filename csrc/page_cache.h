// Tells cached ranges from cold ones, by the best means that the kernel and the file allow.
#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>

#include "file.h"

namespace wl {

// One serves all the threads of a load.
class PageCache {
 public:
  // Whether it holds most of a range.
  bool holds(File& file, int64_t offset, int64_t length);

 private:
  struct Window;
  std::optional<bool> ask_mincore(File& file, int64_t offset, int64_t length, int64_t pages);

  // mincore needs a mapping, and every mmap holds up the other threads. With one for each read,
  // they fall into step, and the disk is idle whenever they copy.
  std::mutex mutex_;
  std::shared_ptr<Window> window_;
};

}  // namespace wl
