// For a range of one axis of the output: which elements of the source each one sums.
#pragma once

#include <algorithm>

#include "resize/geometry.h"

namespace shapesafe::resize {

using Range = Span<int64_t>;

template <typename W>
class Taps {
 public:
  // `count` neighbours from `first`, which counts from the start of `reads()`.
  struct Entry {
    int64_t first, count, weights;
  };

  // Says whether it had to change.
  bool cover(const Plan& plan, const Axis& axis, Range range) {
    if (range.first == range_.first && range.end == range_.end) return false;
    const auto map = Map<int64_t>::of(plan, axis);
    const auto span = [&](int64_t i) {
      return plan.transposed ? map.outputs_of(i) : map.inputs_of(i);
    };
    range_ = range;
    reads_ = {span(range.first).first, span(range.end - 1).end};
    // An output that sums nothing still needs somewhere to point.
    reads_.first = std::min(reads_.first, axis.source_size - 1);
    reads_.end = std::max(reads_.end, reads_.first + 1);
    entries_.clear();
    weights_.clear();
    most_ = 0;
    const double per_unit = 1.0 / map.unit;
    for (int64_t i = range.first; i < range.end; ++i) {
      const Range from = span(i);
      const int64_t first = std::min(from.first, reads_.end - 1) - reads_.first;
      entries_.push_back({first, from.size(), static_cast<int64_t>(weights_.size())});
      most_ = std::max(most_, from.size());
      for (int64_t j = from.first; j < from.end; ++j) {
        const int64_t share = plan.transposed ? map.share(j, i) : map.share(i, j);
        weights_.push_back(share == map.unit ? W{1} : static_cast<W>(share * per_unit));
      }
    }
    return true;
  }

  Range reads() const { return reads_; }
  int64_t most() const { return most_; }
  int64_t size() const { return range_.size(); }
  const Entry& operator[](int64_t i) const { return entries_[i]; }
  const W* weights_of(const Entry& entry) const { return weights_.data() + entry.weights; }

 private:
  Range range_{0, 0}, reads_{0, 0};
  int64_t most_ = 0;
  std::vector<Entry> entries_;
  std::vector<W> weights_;
};

}  // namespace shapesafe::resize
