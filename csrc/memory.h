// Mapped memory: huge-page arenas for tensors, buffers for direct reads, and mapped files.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace wl {

constexpr int64_t kHugePage = 2 << 20;

constexpr int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// One mapping, unmapped when destroyed.
class Region {
 public:
  // Anonymous memory, on huge pages where the system has them. Throws std::bad_alloc.
  explicit Region(int64_t size);
  // A private, writable view of a file. Throws std::system_error.
  Region(int descriptor, int64_t size);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  // A fork during a direct read into private memory can corrupt it, in parent and child alike.
  void keep_from_children();

  char* data() const { return data_; }
  int64_t size() const { return size_; }

 private:
  char* data_;
  int64_t size_;
  int only_in_process_ = 0;
};

// A region that counts the users of each huge page, and gives a page back with its last user.
// It takes no lock, so a tensor can be dropped on any thread, and after a fork.
class Arena {
 public:
  explicit Arena(int64_t size);

  void hold(int64_t offset, int64_t size);
  void release(int64_t offset, int64_t size);

  const Region& region() const { return region_; }

 private:
  Region region_;
  std::unique_ptr<std::atomic<int32_t>[]> users_;
};

}  // namespace wl
