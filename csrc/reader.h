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
#include "page_cache.h"

namespace wl {

enum class Io { kAuto, kDirect, kBuffered };

// Keeps the calling thread on `cpus`, if there are any and the system allows it.
void run_on(const std::vector<int>& cpus);

class Reader {
 public:
  struct Settings {
    Io io;
    // Cached data is bound by the CPU and gets `cached_threads`. The first cold read raises that
    // to `threads`, to keep the disk's queue full.
    int threads, cached_threads;
    int64_t read_bytes;  // the longest read
    // Whether the thread that waits is one of those threads. Its core is then never idle, and
    // waking an idle core can take longer than a small load does.
    bool caller_reads;
    std::vector<int> cpus;
  };

  explicit Reader(Settings settings);
  ~Reader() { close(); }

  void submit(std::shared_ptr<Batch> batch);
  // Whether the batch has finished, or failed, in about the time given. For one thread at a time.
  bool wait(const Batch& batch, double seconds);
  // Drops the reads that have not started. No thread touches a destination once this returns.
  void close();
  // Whether any read has missed the page cache.
  bool is_cold() {
    std::lock_guard lock(mutex_);
    return is_cold_;
  }

  std::atomic<int64_t> direct_bytes{0}, buffered_bytes{0};

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Worker {
    std::optional<File> file;
    char* buffer = nullptr;
  };

  void work();
  void run_next(Lock& lock, Worker& worker);
  void run(Batch& batch, const Read& read, Worker& worker);
  bool is_cold(const Batch& batch, const Read& read, Worker& worker);
  void take_turn(Lock& lock);
  char* buffer_of(Worker& worker);
  void start_threads();
  void note_cold_read();

  const Settings settings_;
  const bool caller_reads_;
  Pace pace_;
  Worker caller_;
  PageCache page_cache_;

  std::mutex mutex_;
  std::condition_variable has_work_, batch_over_;
  std::deque<std::shared_ptr<Batch>> queue_;
  std::vector<std::thread> threads_;
  std::optional<Region> buffers_;
  int64_t buffers_taken_ = 0, submitted_bytes_ = 0, unfinished_reads_ = 0;
  bool is_cold_ = false, closed_ = false;
};

}  // namespace wl
