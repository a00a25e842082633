// Threads that share a loop's tasks. Each starts on a run of its own, so that it reads memory front
// to back, and then takes from the end of the others' runs, because the HTTP processes use the same
// cores and may hold any thread up. They sleep between steps to leave those cores free.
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
  explicit Pool(int threads) : runs_(threads) {
    for (int i = 1; i < threads; i++) workers_.emplace_back([this, i] { serve(i); });
  }

  ~Pool() {
    stopping_ = true;
    work_.ring();
    for (std::thread& worker : workers_) worker.join();
  }

  int size() const { return int(runs_.size()); }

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
    unfinished_.store(count, std::memory_order_relaxed);
    for (int64_t i = 0, n = size(); i < n; i++) {
      runs_[i].tasks.store(Tasks{int(count * i / n), int(count * (i + 1) / n)}, std::memory_order_release);
    }
    loops_++;
    work_.ring();
    take_tasks(0);
    wait(done_, [this] { return unfinished_ == 0; });
  }

  // Calls body(row) for every row < count, several rows to a task.
  template <class F>
  void for_rows(int count, F body) {
    int step = std::max(4, count / (4 * size()));
    run(ceil_div(count, step), [&](int task, int) {
      for (int row = task * step; row < std::min((task + 1) * step, count); row++) body(row);
    });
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

  struct alignas(8) Tasks {
    int first, end;
  };
  struct alignas(LINE) Run {
    std::atomic<Tasks> tasks{Tasks{0, 0}};

    // Returns a task, or -1 if none is left.
    int take(bool from_front) {
      for (Tasks left = tasks.load(); left.first < left.end;) {
        Tasks rest{left.first + from_front, left.end - !from_front};
        if (tasks.compare_exchange_weak(left, rest)) return from_front ? left.first : rest.end;
      }
      return -1;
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
    for (int i = 0; i < size(); i++) {
      Run& run = runs_[(thread + i) % size()];
      for (int task; (task = run.take(i == 0)) >= 0; finished++) call_(body_, task, thread);
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) done_.ring();
  }

  void serve(int thread) {
    for (unsigned seen = 0; !stopping_;) {
      wait(work_, [&] { return loops_ != seen || stopping_; });
      seen = loops_;
      take_tasks(thread);
    }
  }

  std::vector<Run> runs_;  // By thread.
  alignas(LINE) std::atomic<unsigned> loops_{0};
  void (*call_)(void*, int, int) = nullptr;
  void* body_ = nullptr;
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
