// Threads, scratch memory and the error codes of the exported functions.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <new>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

#define SD_EXPORT extern "C" __attribute__((visibility("default")))

namespace structdrop {

enum Status : int { kOk, kOutOfMemory };

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Where `count` things divide into `parts` nearly equal runs.
constexpr int64_t edge_of(int64_t part, int64_t parts, int64_t count) {
  return count / parts * part + std::min(part, count % parts);
}

// Runs `work`, and turns a failed allocation into a status: no exception may cross into Python or out of a thread.
template <class Work>
Status guarded(Work work) {
  try {
    return work();
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
}

// Calls work(item) for each item. Threads take the next one as they come free. With torch loaded first, they are its.
template <class Work>
Status parallel_for(int64_t items, int64_t threads, Work work) {
  std::atomic<int64_t> next{0};
  std::atomic<bool> failed{false};
  const auto drain = [&] {
    const Status status = guarded([&] {
      for (int64_t item; (item = next.fetch_add(1, std::memory_order_relaxed)) < items;) work(item);
      return kOk;
    });
    if (status != kOk) failed = true;
  };
  if (threads > 1 && items > 1) {
    // Always the whole team: OpenMP would end the threads that a smaller one leaves out.
#pragma omp parallel num_threads(int(threads))
    drain();
  } else {
    drain();
  }
  return failed ? kOutOfMemory : kOk;
}

// An uninitialised buffer on a cache line, kept between calls so that its pages stay mapped.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }

  T* get(int64_t count) {
    const size_t bytes = count * sizeof(T);
    if (data_ && bytes <= capacity_ && !kExact) return data_;
    release();
#ifdef MADV_HUGEPAGE
    // A kernel strides through a large buffer, which on small pages would miss the TLB at every step. And from malloc,
    // a block that lives this long would keep the heap below it from shrinking.
    if (bytes >= kHugePage / 8 && !kExact) {
      const size_t capacity = round_up(bytes, kHugePage);
      void* const map = mmap(nullptr, capacity + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (map == MAP_FAILED) throw std::bad_alloc();
      map_ = map, capacity_ = capacity,
      data_ = reinterpret_cast<T*>(round_up(reinterpret_cast<intptr_t>(map), kHugePage));
      madvise(data_, capacity, MADV_HUGEPAGE);
      return data_;
    }
#endif
    data_ = static_cast<T*>(::operator new(bytes, kLine)), capacity_ = bytes;
    return data_;
  }

 private:
#ifdef __SANITIZE_ADDRESS__
  static constexpr bool kExact = true;  // an exact fit each time, so that every overrun shows
#else
  static constexpr bool kExact = false;
#endif
  static constexpr size_t kHugePage = 2 << 20;
  static constexpr std::align_val_t kLine{64};

  void release() {
#ifdef MADV_HUGEPAGE
    if (map_) munmap(map_, capacity_ + kHugePage);
#endif
    if (!map_) ::operator delete(data_, kLine);
    map_ = data_ = nullptr;
  }

  T* data_ = nullptr;
  void* map_ = nullptr;  // that holds `data_`, unless it came from the heap
  size_t capacity_ = 0;
};

}  // namespace structdrop
