// The library's entry points. The library holds no model: it runs the commands that it is given.
#include <exception>

#include "attend.h"
#include "convolve.h"
#include "delta_rule.h"
#include "experts.h"
#include "project.h"
#include "rowwise.h"
#include "sample.h"

namespace {

// The threads and the scratch memory of one back end.
class Machine {
 public:
  explicit Machine(int threads) : pool_(threads) {}

  // Runs the commands in order. Returns false if memory ran out.
  bool run(const Command* commands, int count, const Batch& batch) {
    pool_.set_busy(true);
    bool ran = true;
    try {
      slots_.resize(batch.tokens);
      for (int s = 0; s < batch.segment_count; s++) {
        const Segment& segment = batch.segments[s];
        const Slot* slot = segment.slot < 0 ? nullptr : batch.slots + segment.slot;
        std::fill(slots_.begin() + segment.start, slots_.begin() + segment.end, slot);
      }
      if (batch.tokens > 0) {
        for (int i = 0; i < count; i++) run(commands + i, commands + count, batch);
      }
    } catch (const std::exception&) {
      ran = false;
    }
    pool_.set_busy(false);
    return ran;
  }

 private:
  static Product product_of(const Project& op, const Batch& batch) {
    return {op.x, op.out, batch.tokens, op.parts, op.part_count,
            batch.segments, batch.segment_count, NO_EXPERT};
  }

  // The first projection among the commands, if there is one, so that its As can be prefetched.
  Products next_projection(const Command* command, const Command* end, const Batch& batch) {
    command = std::find_if(command, end, [](const Command& later) { return later.op == PROJECT; });
    if (command == end) return {};
    next_ = product_of(*static_cast<const Project*>(command->arguments), batch);
    return {&next_, 1};
  }

  void run(const Command* command, const Command* end, const Batch& batch) {
    const void* arguments = command->arguments;
    switch (command->op) {
      case PROJECT: {
        const Project& op = *static_cast<const Project*>(arguments);
        Product product = product_of(op, batch);
        Products upcoming = next_projection(command + 1, end, batch);
        return projector_.run({&product, 1}, upcoming, batch.slots, op.exact, pool_);
      }
      case MIX_EXPERTS:
        return mixer_.run(*static_cast<const MixExperts*>(arguments), batch,
                          next_projection(command + 1, end, batch), projector_, pool_);
      case ATTEND:
        return attender_.run(*static_cast<const Attend*>(arguments), batch, slots_.data(), pool_);
      case CONVOLVE:
        return convolve(*static_cast<const Convolve*>(arguments), batch, slots_.data(), pool_);
      case DELTA_RULE:
        return delta_rule(*static_cast<const DeltaRule*>(arguments), batch, slots_.data(),
                          delta_memory_, pool_);
      case SAMPLE: return sampler_.run(*static_cast<const Sample*>(arguments), batch.tokens, pool_);
      case EMBED: return for_tokens<Embed>(arguments, batch);
      case ADD: return for_tokens<Add>(arguments, batch);
      case SOFT_CAP: return for_tokens<SoftCap>(arguments, batch);
      case OVERLAY: {
        const Overlay& op = *static_cast<const Overlay*>(arguments);
        // Most steps mark no token, and so wake no thread.
        for (int token = 0; token < batch.tokens; token++) {
          if (*op.marks[token]) return for_tokens<Overlay>(arguments, batch);
        }
        return;
      }
      case NORMALIZE: return for_tokens<Normalize>(arguments, batch);
      case ANGLES: return for_tokens<Angles>(arguments, batch);
      case ROTATE: return for_tokens<Rotate>(arguments, batch);
      case ACTIVATE: return for_tokens<Activate>(arguments, batch);
      case GATE: return for_tokens<Gate>(arguments, batch);
    }
  }

  // Runs one of the ops of rowwise.h.
  template <class T>
  void for_tokens(const void* arguments, const Batch& batch) {
    const T& op = *static_cast<const T*>(arguments);
    pool_.for_rows(batch.tokens, [&](int token) { apply(op, batch, token, slots_[token]); });
  }

  Pool pool_;
  Projector projector_;
  Product next_{};  // What next_projection returns a view of.
  ExpertMixer mixer_;
  Attender attender_;
  Scratch delta_memory_;
  Sampler sampler_;
  std::vector<const Slot*> slots_;  // Each token's adapter, or null for the base.
};

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

// What the processor has: 0 for only the portable kernels, 1 AVX2, 2 AVX-512, 3 also VNNI.
// Call it in the portable library, which runs anywhere.
EXPORT int lf_processor_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  bool wide = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
              __builtin_cpu_supports("avx512vl");
  if (!wide) return 1;
  return __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
  return 0;
#endif
}

EXPORT int lf_panel() { return PANEL; }
EXPORT void* lf_open(int threads) { return new Machine(threads); }
EXPORT void lf_close(void* machine) { delete static_cast<Machine*>(machine); }

// Returns false if it ran out of memory.
EXPORT bool lf_run(void* machine, const Command* commands, int count, const Batch* batch) {
  return static_cast<Machine*>(machine)->run(commands, count, *batch);
}
