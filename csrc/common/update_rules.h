// The update rules, written once over a number type V: SIMD lanes on the CPU, one number on CUDA.
// To add a rule, add a struct here, name it in with_rule, and give it a twin in torchdag/kernels/twins/updates.py.
#pragma once

#include <cmath>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include "portable.h"

namespace torchdag {

constexpr int kMaxHistorySlots = 2;

// One parameter's contiguous buffers and its own settings. For a half type, all buffers but the data are float32.
struct Parameter {
  void* data;
  void* master;  // For a half type: the data before it was rounded, which keeps steps too small to show in it.
  void* diff;
  void* history[kMaxHistorySlots];
  double* steps;  // For AdamW: how often it has been updated.
  int64_t size;
  double rate;  // Its lr_mult, until a kernel has multiplied that by the shared rate.
  double decay;
  double delta;
};

// What all the parameters of one call share.
struct SharedSettings {
  const double* rate;      // These three lie on the data's device.
  const void* diff_scale;  // Null, or one number of the history's type.
  const int64_t* failed;   // Null, or a number. Unless that is 0, the update only zeroes the diffs.
  double momentum, momentum2;
  bool l1;  // The decay pulls by the data's sign instead of by the data.
};

// AdamW's bias corrections, as factors of a parameter's rate and delta.
struct Corrections {
  double rate, delta;
};

TORCHDAG_FORMULA Corrections count_step(double& steps, const SharedSettings& shared) {
  steps += 1;
  const double root_correction2 = std::sqrt(1 - std::pow(shared.momentum2, steps));
  return {root_correction2 / (1 - std::pow(shared.momentum, steps)), root_correction2};
}

TORCHDAG_FORMULA void correct(Parameter& parameter, const Corrections& corrections) {
  parameter.decay *= parameter.rate;
  parameter.rate *= corrections.rate;
  parameter.delta *= corrections.delta;
}

template <typename Math, typename V>
struct Settings {
  V rate, decay, diff_scale, momentum, momentum2, one_minus_momentum, one_minus_momentum2, delta;
  bool l1;

  // The complements are taken in double precision: 1 - 0.999f is wrong in its fifth digit.
  TORCHDAG_FORMULA Settings(const Parameter& parameter, const SharedSettings& shared)
      : rate(Math(parameter.rate)),
        decay(Math(parameter.decay)),
        diff_scale(shared.diff_scale ? *static_cast<const Math*>(shared.diff_scale) : Math(1)),
        momentum(Math(shared.momentum)),
        momentum2(Math(shared.momentum2)),
        one_minus_momentum(Math(1 - shared.momentum)),
        one_minus_momentum2(Math(1 - shared.momentum2)),
        delta(Math(parameter.delta)),
        l1(shared.l1) {}
};

// A rule's step advances the history and returns what to subtract from the data.
struct SGD {
  static constexpr int kSlots = 1;

  template <typename Math, typename V>
  static TORCHDAG_FORMULA V step(const V& gradient, V* history, const Settings<Math, V>& settings) {
    V& velocity = history[0];
    velocity = settings.momentum * velocity + settings.rate * gradient;
    return velocity;
  }
};

struct Nesterov {
  static constexpr int kSlots = 1;

  template <typename Math, typename V>
  static TORCHDAG_FORMULA V step(const V& gradient, V* history, const Settings<Math, V>& settings) {
    return settings.momentum * SGD::step(gradient, history, settings) + settings.rate * gradient;
  }
};

struct AdaGrad {
  static constexpr int kSlots = 1;

  template <typename Math, typename V>
  static TORCHDAG_FORMULA V step(const V& gradient, V* history, const Settings<Math, V>& settings) {
    V& squares = history[0];
    squares = squares + gradient * gradient;
    return settings.rate * gradient / (sqrt(squares) + settings.delta);
  }
};

// Its rms_decay comes as momentum2.
struct RMSProp {
  static constexpr int kSlots = 1;

  template <typename Math, typename V>
  static TORCHDAG_FORMULA V step(const V& gradient, V* history, const Settings<Math, V>& settings) {
    V& mean_square = history[0];
    mean_square = settings.momentum2 * mean_square + settings.one_minus_momentum2 * gradient * gradient;
    return settings.rate * gradient / (sqrt(mean_square) + settings.delta);
  }
};

struct AdaDelta {
  static constexpr int kSlots = 2;

  template <typename Math, typename V>
  static TORCHDAG_FORMULA V step(const V& gradient, V* history, const Settings<Math, V>& settings) {
    V& mean_square = history[0];
    V& mean_square_step = history[1];
    mean_square = settings.momentum * mean_square + settings.one_minus_momentum * gradient * gradient;
    const V step = gradient * sqrt((mean_square_step + settings.delta) / (mean_square + settings.delta));
    mean_square_step = settings.momentum * mean_square_step + settings.one_minus_momentum * step * step;
    return settings.rate * step;
  }
};

// The caller folds the bias correction into the rate.
struct Adam {
  static constexpr int kSlots = 2;

  template <typename Math, typename V>
  static TORCHDAG_FORMULA V step(const V& gradient, V* history, const Settings<Math, V>& settings) {
    V& mean = history[0];
    V& mean_square = history[1];
    mean = settings.momentum * mean + settings.one_minus_momentum * gradient;
    mean_square = settings.momentum2 * mean_square + settings.one_minus_momentum2 * gradient * gradient;
    return settings.rate * mean / (sqrt(mean_square) + settings.delta);
  }
};

// Adam's step, with the decay beside it and not in the gradient. `correct` prepares its settings.
struct AdamW : Adam {};

// SIMD lanes bring their own.
template <typename Number>
TORCHDAG_FORMULA Number sign(Number value) {
  return Number(value > 0) - Number(value < 0);
}

template <typename Rule, typename Math, typename V>
TORCHDAG_FORMULA V updated(const V& data, const V& diff, V* history, const Settings<Math, V>& settings) {
  if constexpr (std::is_same_v<Rule, AdamW>) {
    const V decayed = data - settings.decay * (settings.l1 ? sign(data) : data);
    return decayed - Rule::step(diff * settings.diff_scale, history, settings);
  } else {
    const V gradient = diff * settings.diff_scale + settings.decay * (settings.l1 ? sign(data) : data);
    return data - Rule::step(gradient, history, settings);
  }
}

// Calls `body` with the rule of that name, if there is one.
template <typename Body>
void with_rule(std::string_view name, const Body& body) {
  if (name == "SGD") body(SGD{});
  if (name == "Nesterov") body(Nesterov{});
  if (name == "AdaGrad") body(AdaGrad{});
  if (name == "RMSProp") body(RMSProp{});
  if (name == "AdaDelta") body(AdaDelta{});
  if (name == "Adam") body(Adam{});
  if (name == "AdamW") body(AdamW{});
}

}  // namespace torchdag
