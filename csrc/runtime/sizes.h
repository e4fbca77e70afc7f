// A tensor's sizes or strides. Those of the usual ranks take no allocation.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

namespace shapesafe {

class Sizes {
 public:
  explicit Sizes(int64_t rank = 0) : rank_(rank), many_(rank > kFew ? rank : 0) {}

  int64_t size() const { return rank_; }
  int64_t* begin() { return rank_ > kFew ? many_.data() : few_.data(); }
  const int64_t* begin() const { return rank_ > kFew ? many_.data() : few_.data(); }
  int64_t* end() { return begin() + rank_; }
  const int64_t* end() const { return begin() + rank_; }
  int64_t& operator[](int64_t axis) { return begin()[axis]; }
  int64_t operator[](int64_t axis) const { return begin()[axis]; }

  bool operator==(const Sizes& other) const {
    return std::equal(begin(), end(), other.begin(), other.end());
  }

  bool is_empty() const { return std::find(begin(), end(), 0) != end(); }

 private:
  static constexpr int64_t kFew = 6;
  int64_t rank_;
  std::array<int64_t, kFew> few_{};
  std::vector<int64_t> many_;
};

}  // namespace shapesafe
