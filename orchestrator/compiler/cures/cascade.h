// A sum in three stages, so that no float takes on many terms. It stands in for Inductor's CascadeSumHelper, which
// allocates memory for each result and so would slow down short sums. `sums.py` puts it before each kernel that needs it.
#ifndef ORCHESTRATE_CASCADE
#define ORCHESTRATE_CASCADE
template <typename T, uint64_t>
struct Cascade {
  static constexpr uint64_t kTermsInAStage = 1024;
  T low{0}, middle{0}, high{0};
  uint64_t count = 0;

  explicit Cascade(uint64_t) {}

  C10_ALWAYS_INLINE T advance(const T& sum) {
    low = sum;
    if (C10_UNLIKELY(++count % kTermsInAStage == 0)) {
      middle = middle + low;
      low = T(0);
      if (count % (kTermsInAStage * kTermsInAStage) == 0) {
        high = high + middle;
        middle = T(0);
      }
    }
    return low;
  }
};

template <typename T, uint64_t N>
C10_ALWAYS_INLINE T cascade_sum_combine(const T& term, Cascade<T, N>* cascade) {
  return cascade->advance(cascade->low + term);
}

template <typename T, uint64_t N>
C10_ALWAYS_INLINE T cascade_sum_combine(const T& term, int64_t lanes, Cascade<T, N>* cascade) {
  return cascade->advance(T::set(cascade->low, cascade->low + term, lanes));
}

template <typename T, uint64_t N>
C10_ALWAYS_INLINE T cascade_sum_final(Cascade<T, N>* cascade) {
  return cascade->low + cascade->middle + cascade->high;
}
#endif
