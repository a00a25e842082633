// A pool of threads for parallel loops, with work stealing.
//
// - One thread calls `run`, takes part as thread 0, and returns when every task has ended.
// - Each thread starts on a run of consecutive tasks, so that it reads memory front to back.
// - Then it steals from the ends of the others' runs, because the HTTP processes use the same cores
//   and may hold any thread up. So which thread runs a task must not change its result.
// - Within a step an idle thread spins briefly. Between steps it sleeps, to leave those cores free.
// - A task must not throw, so its memory is reserved before the loop.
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
    for (int i = 1; i < threads; i++) workers_.emplace_back([this, i] { work(i); });
  }

  ~Pool() {
    stopping_ = true;
    work_.notify();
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
      Tasks share{int(count * i / n), int(count * (i + 1) / n)};
      runs_[i].tasks.store(share, std::memory_order_release);
    }
    loops_++;
    work_.notify();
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
  // A condition variable that costs no system call while nobody sleeps on it.
  struct alignas(LINE) Signal {
    std::atomic<int> sleepers{0};
    std::mutex mutex;
    std::condition_variable condition;

    void notify() {
      if (sleepers == 0) return;
      { std::lock_guard<std::mutex> lock(mutex); }
      condition.notify_all();
    }
  };

  struct alignas(8) Tasks {
    int first, end;
  };
  // One thread's remaining tasks.
  struct alignas(LINE) Run {
    std::atomic<Tasks> tasks{Tasks{0, 0}};

    // Returns a task, or -1 if none is left.
    int take(bool from_front) {
      for (Tasks left = tasks.load(); left.first < left.end;) {
        Tasks rest = from_front ? Tasks{left.first + 1, left.end} : Tasks{left.first, left.end - 1};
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

  // Returns once ready() holds. While the pool is busy it spins for SPIN before it sleeps.
  template <class F>
  void wait(Signal& signal, F ready) {
    std::chrono::steady_clock::time_point deadline;
    for (int spins = 1; busy_.load(std::memory_order_relaxed); spins++) {
      if (ready()) return;
      relax();
      if (spins % 64 != 0) continue;
      auto now = std::chrono::steady_clock::now();
      if (spins == 64) deadline = now + SPIN;
      if (now > deadline) break;
    }
    std::unique_lock<std::mutex> lock(signal.mutex);
    signal.sleepers++;
    signal.condition.wait(lock, ready);
    signal.sleepers--;
  }

  // Runs the thread's own tasks and then steals, until none is left. A thread reads the loop's
  // body only while it holds one of that loop's tasks, so the body is still alive.
  void take_tasks(int thread) {
    int finished = 0;
    for (int i = 0; i < size(); i++) {
      Run& run = runs_[(thread + i) % size()];
      for (int task; (task = run.take(i == 0)) >= 0; finished++) call_(body_, task, thread);
    }
    if (finished > 0 && unfinished_.fetch_sub(finished) == finished) done_.notify();
  }

  // The life of a worker thread.
  void work(int thread) {
    for (unsigned seen = 0; !stopping_;) {
      wait(work_, [&] { return loops_ != seen || stopping_; });
      seen = loops_;
      take_tasks(thread);
    }
  }

  std::vector<Run> runs_;  // By thread.
  alignas(LINE) std::atomic<unsigned> loops_{0};  // The number of loops that have begun.
  void (*call_)(void*, int, int) = nullptr;
  void* body_ = nullptr;
  alignas(LINE) std::atomic<int> unfinished_{0};
  alignas(LINE) std::atomic<bool> busy_{false};
  std::atomic<bool> stopping_{false};
  Signal work_, done_;
  std::vector<std::thread> workers_;
};

// Aligned memory that an op reuses from call to call. It only grows, and growing moves it.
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
