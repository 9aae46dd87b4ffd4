// What a training step does thousands of times, and Python too slowly: making a tensor, and launching a kernel.
#include <nanobind/nanobind.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <stdint.h>
#include <string.h>

#include <vector>

namespace nb = nanobind;

namespace {

// DLPack's DLManagedTensor, and after it what it points to.
struct Loan {
  uint64_t address;
  int32_t device_type, device_number, rank;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t offset;
  void* context;
  void (*end)(Loan*);
};

struct Lent : Loan {
  std::vector<int64_t> own_shape, own_strides;
  nb::list idle;
  nb::object block;
};

constexpr int32_t extension_device = 12;  // kDLExtDev, which torch takes for its spare device type.
constexpr char unclaimed[] = "dltensor";

// Work is queued in order, so a block may be lent again as soon as its last tensor is gone.
void end_loan(Loan* loan) {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire lock;
  const auto lent = static_cast<Lent*>(loan);
  lent->idle.append(lent->block);
  delete lent;
}

nb::object lend(nb::list idle, nb::tuple block, std::tuple<uint8_t, uint8_t> type, std::vector<int64_t> shape,
                std::vector<int64_t> strides) {
  const auto [code, bits] = type;
  const Loan head{nb::cast<uint64_t>(block[0]), extension_device, 0, int32_t(shape.size()), code, bits, 1,
                  nullptr, nullptr, 0, nullptr, end_loan};
  const auto lent = new Lent{head, std::move(shape), std::move(strides), idle, block};
  lent->shape = lent->own_shape.data(), lent->strides = lent->own_strides.data();
  return nb::steal(PyCapsule_New(static_cast<Loan*>(lent), unclaimed, [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, unclaimed)) end_loan(static_cast<Loan*>(PyCapsule_GetPointer(capsule, unclaimed)));
  }));
}

typedef int LaunchKernel(void* kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned shared,
                         void* stream, void** arguments, void** extra);

// One launch of launcher.py's table. Its argument follows it, and then its places.
struct Launch {
  void* const* kernel;
  uint32_t blocks, threads, words, places;
};

// A word of the argument that is to be an address: an offset from one of the starts.
struct Place {
  uint32_t word, start;
  uint64_t offset;
};

template <class T>
T take(const char*& at) {
  T value;
  memcpy(&value, at, sizeof value);
  at += sizeof value;
  return value;
}

// The first status that is not success. The driver copies each argument as it queues the launch.
int launch(uintptr_t launch_kernel, nb::bytes table, const std::vector<uint64_t>& starts) {
  std::vector<uint64_t> argument;
  for (const char *at = table.c_str(), *end = at + table.size(); at < end;) {
    const auto each = take<Launch>(at);
    argument.resize(each.words);
    memcpy(argument.data(), at, 8 * each.words);
    at += 8 * each.words;
    for (uint32_t i = 0; i < each.places; i++) {
      const auto place = take<Place>(at);
      argument.at(place.word) = starts.at(place.start) + place.offset;
    }
    void* arguments[] = {argument.data()};
    const int status = reinterpret_cast<LaunchKernel*>(launch_kernel)(*each.kernel, each.blocks, 1, 1, each.threads, 1,
                                                                      1, 0, nullptr, arguments, nullptr);
    if (status) return status;
  }
  return 0;
}

}  // namespace

NB_MODULE(_steps, module) {
  module.def("lend", lend);
  module.def("launch", launch);
}
