// The reader threads of one load. They take reads in the order that batches were submitted.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "batch.h"
#include "memory.h"

namespace wl {

enum class Io { kAuto, kDirect, kBuffered };

// Keeps the calling thread on `cpus`, if there are any and the system allows it.
void run_on(const std::vector<int>& cpus);

class Reader {
 public:
  // Cached data is bound by the CPU and gets `cached_threads`. The first cold read raises that to
  // `threads`, to keep the disk's queue full.
  Reader(Io io, int threads, int cached_threads, std::vector<int> cpus);
  ~Reader() { close(); }

  void submit(std::shared_ptr<Batch> batch);
  // Whether the batch has finished, or failed, within the time given.
  bool wait(const Batch& batch, double seconds);
  // Drops the reads that have not started. No thread touches a destination once this returns.
  void close();

  std::atomic<int64_t> direct_bytes{0}, buffered_bytes{0};

 private:
  struct Worker {
    std::optional<File> file;
    std::optional<Region> buffer;
    char* reserve(int64_t size);
  };

  void work();
  void run(Batch& batch, const Read& read, Worker& worker);
  void start_threads();
  void note_cold_read();

  const Io io_;
  const size_t most_threads_;
  const std::vector<int> cpus_;

  std::mutex mutex_;
  std::condition_variable has_work_, batch_over_;
  std::deque<std::shared_ptr<Batch>> queue_;
  std::vector<std::thread> threads_;
  size_t wanted_threads_, unfinished_reads_ = 0;
  bool closed_ = false;
};

}  // namespace wl
