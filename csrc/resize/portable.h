// The resize kernel's loops, for any processor. Each sums in the wide type and rounds once.
#pragma once

#include "resize/taps.h"

namespace shapesafe::resize {

struct Portable {
  template <typename Work>
  static void enter(const Work& work) {
    work();
  }

  // out[0, run) is the weighted sum of `count` runs that lie `stride` apart. The last argument
  // says how far ahead the output may be prefetched.
  template <typename Out, typename In, typename W>
  static void blend(Out* out, const In* in, int64_t stride, const W* weights, int64_t count,
                    int64_t run, int64_t = 0) {
    if (count == 2) {
      const W a = weights[0], b = weights[1];
      for (int64_t i = 0; i < run; ++i) {
        out[i] = narrow<Out>(a * widen(in[i]) + b * widen(in[stride + i]));
      }
      return;
    }
    constexpr int64_t kPiece = 8;
    int64_t at = 0;
    for (; at + kPiece <= run; at += kPiece) {
      blend_few<kPiece>(out + at, in + at, stride, weights, count);
    }
    for (; at < run; ++at) blend_few<1>(out + at, in + at, stride, weights, count);
  }

  template <typename Out, typename In>
  static void convert(Out* out, const In* in, int64_t run) {
    for (int64_t i = 0; i < run; ++i) out[i] = narrow<Out>(widen(in[i]));
  }

  // Resizes dense rows of columns, each of a few `lanes`.
  template <typename W>
  class Rows {
   public:
    void prepare(const Taps<W>& taps, int64_t lanes) { taps_ = &taps, lanes_ = lanes; }

    // Whether `run` reads past a row's end, and so needs its rows in scratch memory.
    bool needs_scratch() const { return false; }

    template <typename Out, typename In>
    void run(Out* out, const In* in) const {
      for (int64_t i = 0; i < taps_->size(); ++i) {
        const auto& entry = (*taps_)[i];
        for (int64_t lane = 0; lane < lanes_; ++lane) {
          blend_few<1>(out + i * lanes_ + lane, in + entry.first * lanes_ + lane, lanes_,
                       taps_->weights_of(entry), entry.count);
        }
      }
    }

   private:
    const Taps<W>* taps_ = nullptr;
    int64_t lanes_ = 0;
  };

 private:
  template <int64_t kRun, typename Out, typename In, typename W>
  static void blend_few(Out* out, const In* in, int64_t stride, const W* weights, int64_t count) {
    W sums[kRun] = {};
    for (int64_t k = 0; k < count; ++k) {
      for (int64_t i = 0; i < kRun; ++i) sums[i] += weights[k] * widen(in[k * stride + i]);
    }
    for (int64_t i = 0; i < kRun; ++i) out[i] = narrow<Out>(sums[i]);
  }
};

}  // namespace shapesafe::resize
