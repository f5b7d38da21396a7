#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <new>
#include <system_error>

namespace wl {
namespace {

int64_t page_size() {
  static const int64_t size = sysconf(_SC_PAGESIZE);
  return size;
}

void* map(int64_t size, int flags, int descriptor) {
  // NORESERVE: free memory is checked before a load, and a stream reserves more than it holds.
  return mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE | flags,
              descriptor, 0);
}

}  // namespace

Region::Region(int64_t size) : size_(round_up(std::max<int64_t>(size, 1), page_size())) {
  void* mapped = map(size_ + kHugePage, MAP_ANONYMOUS, -1);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  char* start = static_cast<char*>(mapped);
  int64_t address = reinterpret_cast<int64_t>(start), head = round_up(address, kHugePage) - address;
  data_ = start + head;
  if (head) munmap(start, head);
  munmap(data_ + size_, kHugePage - head);
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);
#endif
}

Region::Region(int descriptor, int64_t size) : size_(size) {
  void* mapped = map(size, 0, descriptor);
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  data_ = static_cast<char*>(mapped);
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);  // cold data then comes in 2 MiB at a time
#endif
}

Region::~Region() {
  // A child does not have such a mapping, and may have put something else at its address.
  if (!only_in_process_ || only_in_process_ == getpid()) munmap(data_, size_);
}

void Region::keep_from_children() {
#ifdef MADV_DONTFORK
  if (madvise(data_, size_, MADV_DONTFORK) == 0) only_in_process_ = getpid();
#endif
}

Arena::Arena(int64_t size)
    : region_(size), users_(new std::atomic<int32_t>[region_.size() / kHugePage + 1]()) {}

void Arena::hold(int64_t offset, int64_t size) {
  for (int64_t page = offset / kHugePage; page * kHugePage < offset + size; ++page) ++users_[page];
}

void Arena::release(int64_t offset, int64_t size) {
  // Only the first and last page can have other users, so the freed pages are one range.
  int64_t begin = region_.size(), end = 0;
  for (int64_t page = offset / kHugePage; page * kHugePage < offset + size; ++page) {
    if (--users_[page] > 0) continue;
    begin = std::min(begin, page * kHugePage);
    end = std::min((page + 1) * kHugePage, region_.size());
  }
  if (begin >= end) return;
#ifdef __linux__
  madvise(region_.data() + begin, end - begin, MADV_DONTNEED);
#else
  madvise(region_.data() + begin, end - begin, MADV_FREE);
#endif
}

}  // namespace wl
