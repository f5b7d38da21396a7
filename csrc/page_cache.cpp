#include "page_cache.h"

#ifndef __linux__
bool wl::PageCache::holds(File&, int64_t, int64_t) { return true; }
#else
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <vector>

namespace wl {
namespace {

constexpr int64_t kWindowBytes = 1 << 30;  // of address space

bool mostly(int64_t cached, int64_t pages) { return cached * 4 >= pages * 3; }

// A file system that is stacked on another has no pages of its own, so "none" proves nothing there.
bool may_borrow_pages(int descriptor) {
  constexpr uint32_t kOverlay = 0x794C7630, kFuse = 0x65735546;
  struct statfs system;
  if (fstatfs(descriptor, &system) != 0) return true;
  return uint32_t(system.f_type) == kOverlay || uint32_t(system.f_type) == kFuse;
}

// Linux 6.5 and later. Older headers do not name the call.
std::optional<bool> ask_cachestat(int descriptor, int64_t offset, int64_t length, int64_t pages) {
  constexpr long kCachestat = 451;
  int64_t range[2] = {offset, length}, counts[5];
  if (syscall(kCachestat, descriptor, range, counts, 0) != 0) return std::nullopt;
  if (counts[0] == 0 && may_borrow_pages(descriptor)) return std::nullopt;
  return mostly(counts[0], pages);
}

long blocks_read_by_this_thread() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_inblock;
}

// A miss brings its page into the cache, so the page that is tried changes from load to load.
// The page can arrive before the call returns, and then only the count of blocks shows the miss.
bool try_one_page(int descriptor, int64_t offset, int64_t length) {
  uint64_t noise =
      std::chrono::steady_clock::now().time_since_epoch().count() * 0x9E3779B97F4A7C15u;
  char byte;
  iovec part{&byte, 1};
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
  long blocks = blocks_read_by_this_thread();
  bool missed = preadv2(descriptor, &part, 1, offset + (noise >> 16) % length, RWF_NOWAIT) < 0 &&
                errno == EAGAIN;
  posix_fadvise(descriptor, 0, 0, POSIX_FADV_NORMAL);
  return !missed && blocks_read_by_this_thread() == blocks;
}

}  // namespace

struct PageCache::Window {
  dev_t device;
  ino_t inode;
  int64_t start, end;
  void* mapped;

  Window(int descriptor, const struct stat& status, int64_t start, int64_t end)
      : device(status.st_dev),
        inode(status.st_ino),
        start(start),
        end(end),
        mapped(mmap(nullptr, end - start, PROT_NONE, MAP_SHARED, descriptor, start)) {}
  ~Window() {
    if (mapped != MAP_FAILED) munmap(mapped, end - start);
  }

  bool covers(const struct stat& status, int64_t offset, int64_t length) const {
    return device == status.st_dev && inode == status.st_ino && start <= offset &&
           offset + length <= end;
  }
};

std::optional<bool> PageCache::ask_mincore(File& file, int64_t offset, int64_t length,
                                           int64_t pages) {
  // To anyone but its owner, the kernel reports every page of a read-only file as cached.
  struct stat status;
  if (fstat(file.descriptor(), &status) != 0 || (geteuid() != 0 && geteuid() != status.st_uid))
    return std::nullopt;
  std::shared_ptr<Window> window;
  {
    std::lock_guard lock(mutex_);
    if (!window_ || !window_->covers(status, offset, length)) {
      int64_t start = offset / kWindowBytes * kWindowBytes;
      int64_t end = std::min<int64_t>(start + kWindowBytes, status.st_size);
      window_ = std::make_shared<Window>(file.descriptor(), status, start,
                                         std::max(end, offset + length));
    }
    window = window_;
  }
  if (window->mapped == MAP_FAILED) return std::nullopt;
  std::vector<unsigned char> flags(pages);
  char* first = static_cast<char*>(window->mapped) + (offset - window->start);
  if (mincore(first, length, flags.data()) != 0) return std::nullopt;
  return mostly(std::count_if(flags.begin(), flags.end(), [](int flag) { return flag & 1; }),
                pages);
}

bool PageCache::holds(File& file, int64_t offset, int64_t length) {
  int64_t page = sysconf(_SC_PAGESIZE), start = offset / page * page;
  int64_t span = offset + length - start, pages = (span + page - 1) / page;
  if (auto answer = ask_cachestat(file.descriptor(), start, span, pages)) return *answer;
  if (auto answer = ask_mincore(file, start, span, pages)) return *answer;
  return try_one_page(file.descriptor(), offset, length);
}

}  // namespace wl
#endif
