// Reads every operand of one operator, once and in place, and reports values outside their ranges.
// It can also copy an operand, with a stand-in for each bad value.
// Header-free, so that NVRTC alone builds it. After an edit, run `python tools/build_ptx.py`.
// layout.py mirrors these structs, in which every field is 8 bytes wide.

typedef long long int64;
typedef unsigned long long uint64;

constexpr int MAX_OPERANDS = 8, MAX_RANK = 8;
enum Encoding { UNSIGNED, SIGNED, FLOAT };
enum Test { RANGE, OFFSETS, ROWS };

struct Operand {
  const void* data;
  void* copy;   // dense, or null
  int64 count;  // of elements to read
  int64 width, copy_width, encoding, test;
  int64 low, high, has_ignored, ignored;  // `ignored` is also the stand-in, and 0 if there is none
  int64 role;                             // for the host: comes back with a report
  int64 dense;                            // whether element i lies at data[i]
  int64 skips_repeats;                    // whether a dimension with stride 0 is read only once
  int64 rank, sizes[MAX_RANK], strides[MAX_RANK];
};

struct Report {
  int64 launch;  // written last, and 0 until then
  int64 sequence, site, position, value;
  int64 operand[sizeof(Operand) / 8];  // a copy, so that the host keeps nothing per launch
};

// Mapped host memory, where only plain stores are atomic.
struct Mailbox {
  int64 latest_launch;
  int64 signature;    // the host's
  Report reports[1];  // a ring of `capacity`
};

// Device memory, one for each mailbox. It starts as zeros and needs no clearing between launches.
struct Scratch {
  uint64 latches[2 * MAX_OPERANDS];  // the first thread to put its launch's number in one reports
  uint64 sequence;
  uint64 tally;  // of the blocks that have copied their offsets; in the upper half, of those that met a bad one
};

struct Arguments {
  volatile Mailbox* mailbox;
  int64 launch, site;
  Scratch* scratch;
  int64 capacity;
  Operand operands[MAX_OPERANDS];
};

struct Bad {
  int64 position = -1, value = 0;
};

// Floats of any width become integers in the same order: -0.0 is 0, and NaN lies beyond infinity.
template <class Bits>
__device__ __forceinline__ int64 decode(Bits bits, int64 encoding) {
  const int64 magnitude = (int64)(~0ull >> (65 - 8 * sizeof(Bits)));
  const int64 value = bits;
  if (value >= 0 || encoding == SIGNED) return value;
  return encoding == FLOAT ? -(value & magnitude) : value & (magnitude << 1 | 1);
}

// One element, whatever the width and the strides.
__device__ __forceinline__ int64 load(const Operand& operand, uint64 position) {
  int64 offset = operand.dense ? position : 0;
#pragma unroll 1
  for (int dim = operand.dense ? -1 : operand.rank - 1; dim >= 0; dim--) {
    if (operand.skips_repeats && operand.strides[dim] == 0) continue;
    offset += position % operand.sizes[dim] * operand.strides[dim];
    position /= operand.sizes[dim];
  }
  return operand.width == 8   ? decode(((const int64*)operand.data)[offset], operand.encoding)
         : operand.width == 4 ? decode(((const int*)operand.data)[offset], operand.encoding)
         : operand.width == 2 ? decode(((const short*)operand.data)[offset], operand.encoding)
                              : decode(((const signed char*)operand.data)[offset], operand.encoding);
}

__device__ __forceinline__ void store(const Operand& operand, int64 position, int64 value) {
  if (operand.copy_width == 8) ((int64*)operand.copy)[position] = value;
  else ((int*)operand.copy)[position] = value;
}

// Returns whether the scan may stop.
__device__ __forceinline__ bool visit(const Operand& operand, int64 position, int64 value, Bad& bad) {
  const bool ignored = operand.has_ignored && value == operand.ignored;
  const bool is_bad = !ignored && (value < operand.low || value > operand.high);
  if (is_bad && bad.position < 0) bad = {position, value};
  if (operand.copy) store(operand, position, is_bad ? operand.ignored : value);
  return is_bad && !operand.copy;
}

template <class Bits>
__device__ __forceinline__ void scan_dense(const Operand& operand, int64 first, int64 end, int64 step, Bad& bad) {
  constexpr int BATCH = 4;  // loads in flight at once, to hide the memory's latency
#pragma unroll 1
  for (; first < end; first += BATCH * step) {
    Bits batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) batch[i] = first + i * step < end ? ((const Bits*)operand.data)[first + i * step] : 0;
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (first + i * step < end && visit(operand, first + i * step, decode(batch[i], operand.encoding), bad)) return;
  }
}

// The first value out of range among the positions first, first + step, ...
__device__ __forceinline__ Bad scan(const Operand& operand, int64 first, int64 end, int64 step) {
  Bad bad;
  if (!operand.dense) {
#pragma unroll 1
    while (first < end && !visit(operand, first, load(operand, first), bad)) first += step;
  } else if (operand.width == 8) scan_dense<int64>(operand, first, end, step, bad);
  else if (operand.width == 4) scan_dense<int>(operand, first, end, step, bad);
  else if (operand.width == 2) scan_dense<short>(operand, first, end, step, bad);
  else scan_dense<signed char>(operand, first, end, step, bad);
  return bad;
}

// Offsets start at 0, never fall, and stay in range.
__device__ __forceinline__ Bad scan_offsets(const Operand& operand, int64 first, int64 step) {
  Bad bad;
#pragma unroll 1
  for (int64 position = first; position < operand.count; position += step) {
    const int64 value = load(operand, position);
    const bool is_bad = position ? value < 0 || value > operand.high || value < load(operand, position - 1) : value;
    if (is_bad && bad.position <= 0) bad = {position, value};  // any other is worse than a bad first one
    if (operand.copy) store(operand, position, value);
  }
  return bad;
}

// No single stand-in keeps offsets in order. So if any is bad, the last block to finish puts every id in one bag.
__device__ __forceinline__ void mend_offsets(const Operand& operand, Scratch* scratch, bool met_bad) {
  __threadfence();
  const uint64 share = __syncthreads_or(met_bad) ? (1ull << 32) + 1 : 1;
  bool rewrites = false;
  if (threadIdx.x == 0) {
    const uint64 tally = atomicAdd(&scratch->tally, share) + share;
    if ((unsigned)tally == gridDim.x) {
      scratch->tally = 0;
      rewrites = tally >> 32;
    }
  }
  if (!__syncthreads_or(rewrites)) return;
  __threadfence();
#pragma unroll 1
  for (int64 position = threadIdx.x; position < operand.count; position += blockDim.x)
    store(operand, position, position ? operand.high : 0);
}

__device__ __forceinline__ void report(const Arguments& arguments, const Operand& operand, Bad bad) {
  // torch lets some values through. In a ring they get a latch of their own, so that they hide no fatal one.
  const bool may_pass = bad.value != (int)bad.value || (operand.test == OFFSETS && bad.position == 0);
  uint64* latch = &arguments.scratch->latches[arguments.capacity > 1 ? 2 * blockIdx.y + may_pass : 0];
  if (atomicExch(latch, arguments.launch) == arguments.launch) return;
  const uint64 sequence = atomicAdd(&arguments.scratch->sequence, 1);
  volatile Report* entry = arguments.mailbox->reports + sequence % arguments.capacity;
  entry->launch = 0;
  __threadfence_system();
  entry->sequence = sequence;
  entry->site = arguments.site;
  entry->position = bad.position;
  entry->value = bad.value;
#pragma unroll 1
  for (int word = 0; word < sizeof(Operand) / 8; word++) entry->operand[word] = ((const int64*)&operand)[word];
  __threadfence_system();
  entry->launch = arguments.launch;
}

// One row of blocks an operand.
extern "C" __global__ void gpuguard_check(const Arguments arguments) {
  const Operand& operand = arguments.operands[blockIdx.y];
  const int64 thread = (int64)blockIdx.x * blockDim.x + threadIdx.x, threads = (int64)gridDim.x * blockDim.x;
  if (thread == 0 && blockIdx.y == 0) arguments.mailbox->latest_launch = arguments.launch;

  Bad bad;
  if (operand.test == OFFSETS) {
    bad = scan_offsets(operand, thread, threads);
    if (operand.copy) mend_offsets(operand, arguments.scratch, bad.position >= 0);
  } else {
    // ROWS has the range 0..0 and gives each row to one block. A row is bad if nothing in it is out of that range.
    const bool by_row = operand.test == ROWS;
    const int64 length = by_row ? operand.sizes[operand.rank - 1] : operand.count;
#pragma unroll 1
    for (int64 start = by_row ? blockIdx.x * length : 0; start < operand.count; start += gridDim.x * length) {
      const Bad found = scan(operand, start + (by_row ? threadIdx.x : thread), start + length, by_row ? blockDim.x : threads);
      if (!by_row) bad = found;
      else if (!__syncthreads_or(found.position >= 0) && bad.position < 0) bad.position = start;
    }
  }
  if (bad.position >= 0) report(arguments, operand, bad);
}
