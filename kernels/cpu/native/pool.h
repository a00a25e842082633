// Threads that share a loop's tasks. They take them one by one, because the HTTP processes use the
// same cores and may hold any thread up, and they sleep between steps to leave those cores free.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "simd.h"

class Pool {
 public:
  explicit Pool(int threads) {
    for (int i = 1; i < threads; i++) workers_.emplace_back([this, i] { serve(i); });
  }

  ~Pool() {
    stopping_ = true;
    work_.ring();
    for (std::thread& worker : workers_) worker.join();
  }

  int size() const { return int(workers_.size()) + 1; }

  // While the pool is busy, idle workers spin for a while before they sleep.
  void set_busy(bool busy) { busy_.store(busy, std::memory_order_relaxed); }

  // Calls body(task, thread) for every task < count, and returns when all have ended.
  template <class F>
  void run(int count, F body) {
    if (count <= 1 || workers_.empty()) {
      for (int task = 0; task < count; task++) body(task, 0);
      return;
    }
    body_ = &body;
    call_ = [](void* body, int task, int thread) { (*static_cast<F*>(body))(task, thread); };
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    untaken_ = count;
    work_.ring();
    take_tasks(0);
    wait(done_, [this] { return unfinished_ == 0; });
  }

 private:
  struct alignas(LINE) Bell {
    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable condition;

    void ring() {
      if (sleepers == 0) return;
      { std::lock_guard<std::mutex> lock(mutex); }
      condition.notify_all();
    }
  };

  static constexpr std::chrono::microseconds SPIN{150};

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  template <class F>
  void wait(Bell& bell, F ready) {
    std::chrono::steady_clock::time_point deadline;
    for (int spins = 1; busy_.load(std::memory_order_relaxed); spins++) {
      if (ready()) return;
      relax();
      if (spins % 64 != 0) continue;
      auto now = std::chrono::steady_clock::now();
      if (spins == 64) deadline = now + SPIN;
      if (now > deadline) break;
    }
    std::unique_lock<std::mutex> lock(bell.mutex);
    bell.sleepers++;
    bell.condition.wait(lock, ready);
    bell.sleepers--;
  }

  // A thread reads the loop's description only while it holds one of that loop's tasks.
  void take_tasks(int thread) {
    int finished = 0;
    for (int left; (left = untaken_.fetch_sub(1)) > 0; finished++) call_(body_, count_ - left, thread);
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) done_.ring();
  }

  void serve(int thread) {
    while (!stopping_) {
      wait(work_, [this] { return untaken_ > 0 || stopping_; });
      take_tasks(thread);
    }
  }

  alignas(LINE) std::atomic<int> untaken_{0};
  void (*call_)(void*, int, int) = nullptr;
  void* body_ = nullptr;
  int count_ = 0;
  alignas(LINE) std::atomic<int> unfinished_{0};
  alignas(LINE) std::atomic<bool> busy_{false};
  std::atomic<bool> stopping_{false};
  Bell work_, done_;
  std::vector<std::thread> workers_;
};

// Memory that an op reuses from call to call. It is aligned, and only grows.
class Scratch {
 public:
  template <class T>
  T* reserve(size_t count) {
    size_t lines = (count * sizeof(T) + LINE - 1) / LINE;
    if (lines > lines_.size()) lines_.resize(lines);
    return reinterpret_cast<T*>(lines_.data());
  }

 private:
  struct alignas(LINE) Line {
    char bytes[LINE];
  };
  std::vector<Line> lines_;
};
