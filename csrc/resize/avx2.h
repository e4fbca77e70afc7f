// The loops of portable.h for floats of up to 32 bits, eight at a time. The last eight of a run
// overlap those before, so there is no tail.
#pragma once

#include "resize/portable.h"
#include "runtime/vectors.h"

#ifdef SHAPESAFE_X86

namespace shapesafe::resize {

struct Avx2 {
  // Compiles `work`, and all that it calls, for AVX2.
  template <typename Work>
  SHAPESAFE_AVX2_ENTRY static void enter(const Work& work) {
    work();
  }

  template <typename Out, typename In>
  SHAPESAFE_AVX2 static void blend(Out* out, const In* in, int64_t stride, const float* weights,
                                   int64_t count, int64_t run, int64_t ahead) {
    if (run < 8) return Portable::blend(out, in, stride, weights, count, run);
    if (count == 2) {
      const __m256 a = _mm256_set1_ps(weights[0]), b = _mm256_set1_ps(weights[1]);
      const auto mix = [&](int64_t i) SHAPESAFE_AVX2 {
        const __m256 second = _mm256_mul_ps(b, avx2::load8(in + stride + i));
        return _mm256_fmadd_ps(a, avx2::load8(in + i), second);
      };
      int64_t at = 0;
      for (; at + 16 <= run; at += 16) {
        __builtin_prefetch(out + at + ahead, 1);
        __builtin_prefetch(in + stride + at + 256);
        avx2::store16(out + at, mix(at), mix(at + 8));
      }
      if (at + 8 < run) avx2::store8(out + at, mix(at));
      if (at < run) avx2::store8(out + run - 8, mix(run - 8));
      return;
    }
    int64_t at = 0;
    for (; at + 32 <= run; at += 32) blend_vectors<4>(out + at, in + at, stride, weights, count);
    for (; at < run; at += 8) {
      const int64_t i = std::min(at, run - 8);
      blend_vectors<1>(out + i, in + i, stride, weights, count);
    }
  }

  template <typename Out, typename In>
  SHAPESAFE_AVX2 static void convert(Out* out, const In* in, int64_t run) {
    if (run < 8) return Portable::convert(out, in, run);
    for_each_eight(run,
                   [&](int64_t i) SHAPESAFE_AVX2 { avx2::store8(out + i, avx2::load8(in + i)); });
  }

  template <typename W>
  class Rows {
   public:
    void prepare(const Taps<float>& taps, int64_t lanes) {
      length_ = taps.size() * lanes;
      source_length_ = taps.reads().size() * lanes;
      portable_.prepare(taps, lanes);
      way_ = length_ < 8               ? Way::kPortable
             : make_picks(taps, lanes) ? Way::kPicks
             : lanes == 1              ? Way::kDots
                                       : Way::kPortable;
      if (way_ == Way::kDots) make_dots(taps);
    }

    bool needs_scratch() const {
      return way_ == Way::kDots || (way_ == Way::kPicks && source_length_ < 8);
    }

    template <typename Out, typename In>
    SHAPESAFE_AVX2 void run(Out* out, const In* in) const {
      if (way_ == Way::kPicks) return run_picks(out, in);
      if constexpr (std::is_same_v<In, float>) {
        if (way_ == Way::kDots) return run_dots(out, in);
      }
      portable_.run(out, in);
    }

   private:
    enum class Way { kPortable, kPicks, kDots };

    // Where a row grows, one tap of eight outputs lies within eight inputs, and is permuted out.
    struct alignas(32) Pick {
      int32_t places[8];
      float weights[8];
    };

    // Where it shrinks, each output is a dot product. These are four taps of each of eight.
    struct alignas(32) Dots {
      float weights[4][8];
    };

    int64_t start_of(int64_t group) const { return std::min(8 * group, length_ - 8); }

    // Two taps for each output. One that has a single tap repeats it, with no weight.
    bool make_picks(const Taps<float>& taps, int64_t lanes) {
      picks_.resize(2 * ceil_div<int64_t>(length_, 8));
      firsts_.resize(picks_.size());
      if (taps.most() > 2) return false;
      for (size_t p = 0; p < picks_.size(); ++p) {
        int64_t from[8], column = start_of(p / 2) / lanes, lane = start_of(p / 2) % lanes;
        for (int i = 0; i < 8; ++i) {
          const auto& entry = taps[column];
          if (entry.count == 0) return false;  // Zero times an infinity would not be zero.
          const int64_t tap = p % 2;
          from[i] = (entry.first + (tap < entry.count ? tap : 0)) * lanes + lane;
          picks_[p].weights[i] = tap < entry.count ? taps.weights_of(entry)[tap] : 0;
          if (++lane == lanes) lane = 0, ++column;
        }
        const auto [least, most] = std::minmax_element(from, from + 8);
        if (*most - *least >= 8) return false;
        firsts_[p] = std::min(*least, std::max<int64_t>(source_length_ - 8, 0));
        for (int i = 0; i < 8; ++i)
          picks_[p].places[i] = static_cast<int32_t>(from[i] - firsts_[p]);
      }
      return true;
    }

    template <typename Out, typename In>
    SHAPESAFE_AVX2 void run_picks(Out* out, const In* in) const {
      const Pick* pick = picks_.data();
      const int64_t* first = firsts_.data();
      const auto picked = [&](int tap) SHAPESAFE_AVX2 {
        const __m256i places =
            _mm256_load_si256(reinterpret_cast<const __m256i*>(pick[tap].places));
        return _mm256_permutevar8x32_ps(avx2::load8(in + first[tap]), places);
      };
      for_each_eight(length_, [&](int64_t i) SHAPESAFE_AVX2 {
        const __m256 second = _mm256_mul_ps(picked(1), _mm256_load_ps(pick[1].weights));
        avx2::store8(out + i, _mm256_fmadd_ps(picked(0), _mm256_load_ps(pick[0].weights), second));
        pick += 2, first += 2;
      });
    }

    void make_dots(const Taps<float>& taps) {
      const int64_t groups = ceil_div<int64_t>(length_, 8);
      fours_ = std::max<int64_t>(ceil_div<int64_t>(taps.most(), 4), 1);
      dots_.assign(groups * fours_, Dots{});
      firsts_.resize(8 * groups);
      for (int64_t group = 0; group < groups; ++group) {
        for (int i = 0; i < 8; ++i) {
          const auto& entry = taps[start_of(group) + i];
          firsts_[8 * group + i] = entry.first;
          for (int64_t k = 0; k < entry.count; ++k) {
            dots_[group * fours_ + k / 4].weights[i % 4][i / 4 * 4 + k % 4] =
                taps.weights_of(entry)[k];
          }
        }
      }
    }

    template <typename Out>
    SHAPESAFE_AVX2 void run_dots(Out* out, const float* in) const {
      const Dots* dots = dots_.data();
      const int64_t *first = firsts_.data(), taps = 4 * fours_;
      for_each_eight(length_, [&](int64_t at) SHAPESAFE_AVX2 {
        __m256 sums[4] = {};
        for (int64_t k = 0; k < taps; k += 4, ++dots) {
          for (int i = 0; i < 4; ++i) {
            const __m256 weights = _mm256_load_ps(dots->weights[i]);
            const __m256 values = _mm256_loadu2_m128(in + first[i + 4] + k, in + first[i] + k);
            // What has no weight is cleared, since it may be NaN, or past the row's end.
            const __m256 used = _mm256_cmp_ps(weights, _mm256_setzero_ps(), _CMP_NEQ_OQ);
            sums[i] = _mm256_fmadd_ps(_mm256_and_ps(values, used), weights, sums[i]);
          }
        }
        avx2::store8(out + at, _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]),
                                              _mm256_hadd_ps(sums[2], sums[3])));
        first += 8;
      });
    }

    Way way_ = Way::kPortable;
    int64_t length_ = 0, source_length_ = 0, fours_ = 0;
    std::vector<int64_t> firsts_;
    std::vector<Pick> picks_;
    std::vector<Dots> dots_;
    Portable::Rows<float> portable_;
  };

 private:
  template <typename Work>
  SHAPESAFE_AVX2 static void for_each_eight(int64_t run, const Work& work) {
    const int64_t last = run - 8;
    for (int64_t i = 0; i < last; i += 8) work(i);
    work(last);
  }

  // Several sums at once, so that each need not wait for its own last addition.
  template <int kVectors, typename Out, typename In>
  SHAPESAFE_AVX2 static void blend_vectors(Out* out, const In* in, int64_t stride,
                                           const float* weights, int64_t count) {
    __m256 sums[kVectors] = {};
    for (int64_t k = 0; k < count; ++k, in += stride) {
      const __m256 weight = _mm256_set1_ps(weights[k]);
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = _mm256_fmadd_ps(weight, avx2::load8(in + 8 * v), sums[v]);
      }
    }
    if (kVectors == 1) return avx2::store8(out, sums[0]);
    for (int v = 0; v + 1 < kVectors; v += 2) avx2::store16(out + 8 * v, sums[v], sums[v + 1]);
  }
};

}  // namespace shapesafe::resize

#endif
