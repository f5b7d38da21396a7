// Preloaded under the native reader, to make its system calls misbehave.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

namespace {
enum Fault { kNone, kShort, kInterrupt, kFail, kFailDirect, kRefuseOpen, kSlow };
std::atomic<int> fault, code, calls, injected;
std::atomic<long> from_offset;

int fail(int error) {
  ++injected;
  errno = error;
  return -1;
}
}  // namespace

extern "C" {

// Returns how often the last fault struck.
int inject(int kind, int error, long offset) {
  fault = kind, code = error, from_offset = offset;
  return injected.exchange(0);
}

ssize_t preadv(int descriptor, const iovec* parts, int count, off_t offset) {
  static auto real = reinterpret_cast<decltype(&preadv)>(dlsym(RTLD_NEXT, "preadv"));
  bool direct = fcntl(descriptor, F_GETFL) & O_DIRECT;
  if (fault == kInterrupt && ++calls % 3) return fail(EINTR);
  if (fault == kFail && offset >= from_offset) return fail(code);
  if (fault == kFailDirect && direct) return fail(code);
  if (fault == kSlow) usleep(100000);
  ssize_t got = real(descriptor, parts, count, offset);
  if (fault != kShort || got <= code) return got;
  // Report fewer bytes, and spoil the next one, so that a reader that skips it is caught.
  ++injected;
  size_t at = code;
  for (; at >= parts->iov_len; ++parts) at -= parts->iov_len;
  static_cast<char*>(parts->iov_base)[at] ^= 0xFF;
  return code;
}

ssize_t preadv64(int descriptor, const iovec* parts, int count, off64_t offset) {
  return preadv(descriptor, parts, count, offset);
}

int open(const char* path, int flags, ...) {
  __builtin_va_list arguments;
  __builtin_va_start(arguments, flags);
  int mode = __builtin_va_arg(arguments, int);
  __builtin_va_end(arguments);
  if (fault == kRefuseOpen && flags & O_DIRECT) return fail(EINVAL);
  if (fault == kInterrupt && flags & O_DIRECT && ++calls % 3) return fail(EINTR);
  return openat(AT_FDCWD, path, flags, mode);
}
}
