// Reads every operand of one operator, once and in place, and reports values outside their ranges.
// Header-free, so that NVRTC alone builds it. After an edit, run `python tools/build_ptx.py`.
// layout.py mirrors these structs, in which every field is 8 bytes wide.

typedef long long int64;

constexpr int MAX_OPERANDS = 8, MAX_RANK = 8;
enum Encoding { UNSIGNED, SIGNED, FLOAT };

struct Operand {
  const void* data;
  int64 count;  // of elements to read; a dimension with stride 0 is read once
  int64 width, encoding;
  int64 low, high, has_ignored, ignored;
  int64 label;  // for the host: comes back with a finding
  int64 dense;  // whether element i lies at data[i]
  int64 rank, sizes[MAX_RANK], strides[MAX_RANK];
};

// Slots and mailboxes are mapped host memory, where only plain stores are atomic.
struct Slot {
  int64 ran, bad;
};

struct Mailbox {
  int64 full, token, position, value;
  int64 operand[sizeof(Operand) / 8];  // a copy, so that the host keeps nothing per launch
};

struct Arguments {
  volatile Slot* slot;  // for a host that waits; else null
  int64 token;
  volatile Mailbox* mailbox;  // for a host that does not wait
  unsigned* latch;            // device memory: the first to close it fills the mailbox
  Operand operands[MAX_OPERANDS];
};

// Floats of any width become integers in the same order: -0.0 is 0, and NaN lies beyond infinity.
template <class Bits>
__device__ __forceinline__ int64 decode(Bits bits, int64 encoding) {
  const int64 magnitude = (int64)(~0ull >> (65 - 8 * sizeof(Bits)));
  const int64 value = bits;
  if (value >= 0 || encoding == SIGNED) return value;
  return encoding == FLOAT ? -(value & magnitude) : value & (magnitude << 1 | 1);
}

__device__ __forceinline__ int64 offset_of(const Operand& operand, unsigned long long position) {
  int64 offset = 0;
#pragma unroll 1
  for (int dim = operand.rank - 1; dim >= 0; dim--) {
    if (operand.strides[dim] == 0) continue;
    offset += position % operand.sizes[dim] * operand.strides[dim];
    position /= operand.sizes[dim];
  }
  return offset;
}

// The first bad position among this thread's share, or -1.
template <class Bits, bool dense>
__device__ __forceinline__ int64 scan(const Operand& operand, int64& bad_value) {
  constexpr int BATCH = dense ? 4 : 1;  // loads in flight at once, to hide the memory's latency
  const Bits* data = (const Bits*)operand.data;
  const int64 count = operand.count, step = (int64)gridDim.x * blockDim.x;
#pragma unroll 1
  for (int64 first = (int64)blockIdx.x * blockDim.x + threadIdx.x; first < count; first += BATCH * step) {
    Bits batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int64 position = first + i * step;
      batch[i] = position < count ? data[dense ? position : offset_of(operand, position)] : 0;
    }
#pragma unroll
    for (int i = 0; i < BATCH; i++) {
      const int64 position = first + i * step, value = decode(batch[i], operand.encoding);
      const bool ignored = operand.has_ignored && value == operand.ignored;
      if (position < count && !ignored && (value < operand.low || value > operand.high)) {
        bad_value = value;
        return position;
      }
    }
  }
  return -1;
}

template <class Bits>
__device__ __forceinline__ int64 scan(const Operand& operand, int64& bad_value) {
  return operand.dense ? scan<Bits, true>(operand, bad_value) : scan<Bits, false>(operand, bad_value);
}

// One row of blocks an operand.
extern "C" __global__ void gpuguard_check(const Arguments arguments) {
  const Operand& operand = arguments.operands[blockIdx.y];
  volatile Slot* slot = arguments.slot;
  if (slot && blockIdx.x == 0 && blockIdx.y == 0 && threadIdx.x == 0) slot->ran = arguments.token;

  int64 value = 0;
  const int64 position = operand.width == 8   ? scan<long long>(operand, value)
                         : operand.width == 4 ? scan<int>(operand, value)
                         : operand.width == 2 ? scan<short>(operand, value)
                                              : scan<signed char>(operand, value);
  if (position < 0) return;
  if (slot) {
    slot->bad = arguments.token;
  } else if (atomicCAS(arguments.latch, 0u, 1u) == 0) {
    volatile Mailbox* mailbox = arguments.mailbox;
    mailbox->token = arguments.token;
    mailbox->position = position;
    mailbox->value = value;
#pragma unroll 1
    for (int word = 0; word < sizeof(Operand) / 8; word++) mailbox->operand[word] = ((const int64*)&operand)[word];
    __threadfence_system();
    mailbox->full = 1;
  }
}
